"""Loaded into vLLM by its own flags, to stop streams at chosen places, and to make SmolLM2 a model that reasons."""

import asyncio
import os
import signal

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.deepseek_r1_reasoning_parser import DeepSeekR1ReasoningParser


@ReasoningParserManager.register_module("until-question")
class UntilQuestion(DeepSeekR1ReasoningParser):
    """All up to a question mark is reasoning, unless the prompt has one."""

    start_token = "<reponame>"
    end_token = "?"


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
