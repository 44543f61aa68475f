"""Appends keys and values to a ring in a shared region, for kv_consumer.py. After a kill it goes on where it was."""

import time

import stoker
import stoker.torch
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
# Position, key or value, head, dimension.
kv = stoker.torch.zeros("shared/kv", (4096, 2, 8, 64), dtype=torch.float32, device=device)
length = stoker.torch.zeros("shared/kv-length", (1,), dtype=torch.int64, device=device)
stoker.warm()
print(f"ready at position {int(length)}", flush=True)

while True:
    with stoker.using_regions():
        position = int(length)
        kv[position % len(kv)] = position  # a model's prefill would write here
        length[0] = position + 1  # after the data, on the same stream, so that a reader never sees half a position
    time.sleep(0.2)
