"""Clients that never try again, so that each lost request is seen."""

import itertools
import json
import threading
import time

import httpx
from cluster.machine import PATIENCE_S, wait_for

REQUEST = {"model": "chat", "prompt": "Once", "max_tokens": 4, "temperature": 0, "ignore_eos": True}


def client_of(url, key="", keep_alive=True):
    headers = ({"Authorization": f"Bearer {key}"} if key else {}) | ({} if keep_alive else {"Connection": "close"})
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_S, trust_env=False)


def complete(client, stream=False):
    response = client.post("/v1/completions", json=REQUEST | {"stream": stream})
    assert response.status_code == 200, response.text
    parts = [response.text]
    if stream:
        *parts, last = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
        assert last == "[DONE]", response.text
    return "".join(choice["text"] for part in parts for choice in json.loads(part)["choices"])


class Load:
    """Within the block, four clients ask again and again: streaming or not, and keeping their connection or not.

    Each has an answer before the block and after it, and every answer must be the one that `url` gave at first.
    """

    def __init__(self, url, key=""):
        with client_of(url, key) as client:
            self.expected = complete(client)
        self.ended = threading.Event()
        self.failures = []
        self.answers = dict.fromkeys(itertools.product([False, True], repeat=2), 0)
        self.threads = [threading.Thread(target=self._ask, args=(url, key, *kind)) for kind in self.answers]

    def _ask(self, url, key, stream, keep_alive):
        with client_of(url, key, keep_alive) as client:
            took = 0
            while not self.ended.wait(took):  # the pause leaves the machine time for the rest
                began = time.monotonic()
                try:
                    text = complete(client, stream)
                    assert text == self.expected, f"{text!r} is not {self.expected!r}"
                    self.answers[stream, keep_alive] += 1
                except Exception as error:
                    self.failures.append(f"{stream=}, {keep_alive=}: {error!r}")
                took = time.monotonic() - began

    def _answer_each(self):
        before = dict(self.answers)
        wait_for(lambda: self.failures or all(self.answers[kind] > before[kind] for kind in before), "answers")

    def __enter__(self):
        for thread in self.threads:
            thread.start()
        self._answer_each()
        return self

    def __exit__(self, raised, *_):
        try:
            if not raised:
                self._answer_each()
        finally:
            self.ended.set()
        for thread in self.threads:
            thread.join()
        print(f"{sum(self.answers.values())} requests were answered, and {len(self.failures)} failed")
        assert raised or not self.failures, "\n".join(self.failures)
