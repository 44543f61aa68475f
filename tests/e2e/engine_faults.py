"""Loaded into vLLM or SGLang, to stop streams at chosen places."""

import asyncio
import multiprocessing
import os
import signal


class Faults:
    """Acts on a response after the number of events that a header gives.

    X-Hold: stalls the first delivery of a request. X-Hold-Always: stalls every delivery. X-Die: kills the server, after
    that many events on the first delivery, and at once on later ones.
    """

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        headers = dict(scope.get("headers", ()))
        resumed = headers.get(b"stoker-journal") == b"resume"
        if b"x-die" in headers:
            left = 0 if resumed else int(headers[b"x-die"])
        else:
            left = int(headers.get(b"x-hold-always", -1 if resumed else headers.get(b"x-hold", -1)))

        async def send_some(message):
            nonlocal left
            if message.get("body"):
                if left == 0 and b"x-die" in headers:
                    os.kill(os.getpid(), signal.SIGKILL)
                if left == 0:
                    await asyncio.Event().wait()
                left -= 1
            await send(message)

        await self.app(scope, receive, send_some)


def add_to_sglang():
    if multiprocessing.parent_process() is None:
        from sglang.srt.entrypoints.http_server import app

        app.add_middleware(Faults)
    elif os.path.exists("/dev/nvidiactl"):  # SGLang's own GPU kernels lack float32
        from sglang.srt.layers.utils.multi_platform import MultiPlatformOp

        MultiPlatformOp.dispatch_forward = lambda self: self.forward_native
    else:  # SGLang applies a grammar's mask only on a GPU
        from sglang.srt.constrained.xgrammar_backend import XGrammarGrammar, XGrammarGrammarBackend
        from xgrammar import apply_token_bitmask_inplace

        apply = staticmethod(lambda logits, vocab_mask: apply_token_bitmask_inplace(logits, vocab_mask))
        XGrammarGrammar.apply_vocab_mask = XGrammarGrammarBackend.apply_vocab_mask = apply


class Damage:
    """A worker extension, which /collective_rpc reaches."""

    def overwrite_weights(self):
        """Those that are large enough to be in slabs. Returns their size."""
        large = [each.data for each in self.model_runner.model.parameters() if each.nbytes >= 16 << 20]
        return sum(each.fill_(0.5).nbytes for each in large)
