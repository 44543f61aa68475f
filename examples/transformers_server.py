"""A small completion server on transformers. It knows nothing of Stoker.

python3 transformers_server.py HuggingFaceTB/SmolLM2-135M-Instruct --port 8001 --compile
curl localhost:8001/v1/completions -d '{"prompt": "The capital of France is", "max_tokens": 8}'
"""

import argparse
import json
import math
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, StaticCache

DTYPE = torch.bfloat16


class BadRequestError(Exception):
    pass


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Serves /v1/completions and /health on loopback.")
    parser.add_argument("model", help="a folder or a name on the Hugging Face hub")
    parser.add_argument("--port", type=int, default=8001)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--max-context", type=int, default=1024)
    parser.add_argument("--compile", action="store_true", help="on a GPU, decode with torch.compile and CUDA graphs")
    return parser.parse_args()


def load_model(options: argparse.Namespace) -> Any:
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=DTYPE)


class Completer:
    """Completes one request at a time, always on the same thread: torch.compile keeps its graphs for each thread."""

    def __init__(self, model: Any, options: argparse.Namespace) -> None:
        self._options = options
        self._tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
        self._model = model.eval()
        end = self._tokenizer.eos_token_id
        self._model.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
            eos_token_id=end, pad_token_id=end, disable_compile=not options.compile
        )
        self._cache = StaticCache(model.config, options.max_context)
        self._thread = ThreadPoolExecutor(max_workers=1)
        for _ in range(2):  # compiles, then captures
            self._thread.submit(self._generate, [0, 0], min_new_tokens=4, max_new_tokens=4).result()

    def complete(self, request: Any) -> dict[str, Any]:
        return self._thread.submit(self._complete, request).result()

    def _generate(self, prompt: list[int], **settings: Any) -> list[int]:
        self._cache.reset()  # type: ignore[no-untyped-call]
        tokens = torch.tensor([prompt], device=self._options.device)
        mask = torch.ones_like(tokens)
        output = self._model.generate(tokens, attention_mask=mask, past_key_values=self._cache, **settings)
        return list(output[0, len(prompt) :].tolist())

    def _complete(self, request: Any) -> dict[str, Any]:
        if not isinstance(request, dict) or not isinstance(request.get("prompt"), str):
            raise BadRequestError("the body must be an object whose `prompt` is a string")
        if request.get("stream"):
            raise BadRequestError("this server does not stream")
        prompt = self._tokenizer.encode(request["prompt"].encode(errors="replace").decode())
        max_tokens, temperature = request.get("max_tokens", 16), request.get("temperature", 0)
        if not prompt or type(max_tokens) is not int or not 0 < max_tokens <= self._options.max_context - len(prompt):
            raise BadRequestError(
                f"the prompt and `max_tokens` must be positive and fit in {self._options.max_context}"
            )
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise BadRequestError("`temperature` must be a number, 0 or more")

        sampling = {"do_sample": True, "temperature": float(temperature)} if temperature > 1e-3 else {}
        tokens = self._generate(prompt, max_new_tokens=max_tokens, **sampling)
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        reason = "stop" if tokens[-1] == self._tokenizer.eos_token_id else "length"
        return {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": self._options.model,
            "choices": [{"index": 0, "text": text, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": len(prompt),
                "completion_tokens": len(tokens),
                "total_tokens": len(prompt) + len(tokens),
            },
        }


def make_server(model: Any, options: argparse.Namespace) -> ThreadingHTTPServer:
    """Warms the model up, and only then listens."""
    completer = Completer(model, options)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            if self.path == "/health":
                self.reply(200, {"status": "ok"})
            else:
                self.refuse(404, "there is no such path")

        def do_POST(self) -> None:
            try:
                request = json.loads(self.rfile.read(max(int(self.headers.get("Content-Length", 0)), 0)))
                if self.path == "/v1/completions":
                    self.reply(200, completer.complete(request))
                else:
                    self.refuse(404, "there is no such path")
            except (BadRequestError, ValueError) as error:
                self.refuse(400, str(error))

        def refuse(self, status: int, message: str) -> None:
            self.reply(status, {"error": {"message": message, "type": "invalid_request_error"}})

        def reply(self, status: int, answer: dict[str, Any]) -> None:
            body = json.dumps(answer).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    return ThreadingHTTPServer(("127.0.0.1", options.port), Handler)


if __name__ == "__main__":
    options = parse_options()
    make_server(load_model(options).to(options.device), options).serve_forever()
