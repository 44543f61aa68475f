"""transformers_server.py with its weights in a region.

Its snapshots hold no weights, its spares share one copy of them, and only the first instance reads the files.
"""

import stoker
import stoker.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers_server import DTYPE, load_model, make_server, parse_options

options = parse_options()
with torch.device("meta"):
    config = AutoConfig.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_config(config, dtype=DTYPE)  # type: ignore[no-untyped-call]
stoker.torch.move_module("weights", model, device=options.device, load=lambda: load_model(options))

server = make_server(model, options)
stoker.warm()
server.serve_forever()
