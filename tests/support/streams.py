"""A streamed answer, read on a thread of its own."""

import json
import os
import signal
import threading

from support.server import PATIENCE_S, freeze, wait_for


class Stream:
    def __init__(self, server, path="/v1/completions", **request):
        self.chunks = []
        self.token_ids = []
        self.done = False
        self.error = None
        body = {"stream": True, "return_token_ids": True, "stream_options": {"include_usage": True}} | request
        self._thread = threading.Thread(target=self._read, args=(server.http, path, body), daemon=True)
        self._thread.start()

    def _read(self, http, path, body):
        try:
            with http.stream("POST", path, json=body) as response:
                if response.status_code != 200:
                    self.error = json.loads(response.read())["error"] | {"status": response.status_code}
                    return
                for line in response.iter_lines():
                    if line:
                        self._take(line.removeprefix("data: "))
        except Exception as error:  # the test's own thread reports it
            self.error = {"message": repr(error)}

    def _take(self, data):
        if data == "[DONE]":
            self.done = True
            return
        chunk = json.loads(data)
        if "error" in chunk:
            self.error = chunk["error"]
            return
        self.chunks.append(chunk)
        for choice in chunk["choices"]:
            self.token_ids += choice.get("token_ids") or []

    def running(self):
        return self._thread.is_alive()

    def wait_for_tokens(self, count):
        wait_for(lambda: len(self.token_ids) >= count or not self.running(), f"{count} tokens")

    def join(self):
        self._thread.join(PATIENCE_S)
        assert not self.running()
        return self

    def finish(self):
        self.join()
        assert self.error is None and self.done, self.error
        return self

    def choices(self):
        """Everything that the client was told of the answer: text, tokens, log-probabilities, finish reason."""
        return [choice for chunk in list(self.chunks) for choice in chunk["choices"]]

    def usage(self):
        return self.chunks[-1]["usage"]


def frozen_stream(server, pid, tokens=1, **request):
    """Stops the replica in the midst of a stream. If a busy test comes too late for one, it takes another."""

    def attempt():
        stream = Stream(server, **request)
        stream.wait_for_tokens(tokens)
        freeze(pid)
        if server.worker()["requests"]["running"]:
            return stream
        os.kill(pid, signal.SIGCONT)
        stream.finish()
        return None

    return wait_for(attempt, "a stream that is still running")
