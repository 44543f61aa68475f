"""Reads, with no copy, the keys and values that kv_producer.py writes in another worker."""

import time

import stoker
import stoker.torch
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
kv = stoker.torch.open_tensor("shared/kv", (-1, 2, 8, 64), dtype=torch.float32, device=device)
length = stoker.torch.open_tensor("shared/kv-length", (1,), dtype=torch.int64, device=device)
stoker.warm()
print("ready", flush=True)

while True:
    with stoker.using_regions():
        if (position := int(length) - 1) >= 0:
            print(f"position {position} holds {kv[position % len(kv)].mean().item():.0f}", flush=True)
    time.sleep(1)
