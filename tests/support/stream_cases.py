"""What holds for the streams of both vLLM and SGLang. The engine has loaded engine_faults.py."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from support.answers import Answer, client_of, json_answer
from support.paths import HAS_GPU, ROOT
from support.server import Server, wait_for, write_config

E2E = ROOT / "tests/e2e"
CITY = json_answer(city={"enum": ["Paris", "Oslo"]})
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY["json_schema"]["schema"]}}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
STORY = {"prompt": "Once upon a time", "max_tokens": 10}
MOST_STREAMS = 96
MIGRATE = ["migrate", "--force", "--to", "cuda:0" if HAS_GPU else "cpu:1"]


def serving_engine(folder, command, env):
    """The body of a fixture. The engine finds modules in `folder` too."""
    path = os.pathsep.join(filter(None, [str(E2E), str(folder / "site"), os.environ.get("PYTHONPATH")]))
    keys = {"command": command, "device": "cuda:0" if HAS_GPU else "cpu", "stall_timeout": "5s" if HAS_GPU else "20s"}
    keys |= {"env": env | {"PYTHONPATH": path}, "restart_backoff": "1ms", "hold_timeout": "10m"}
    server = Server(folder / "state", "run", "-c", write_config(folder / "stoker.toml", {"engine": keys}))
    try:
        wait_for(lambda: server.worker()["state"] in ("ready", "failed"), "the engine", patience=600)
        yield server
    finally:
        print(server.log(), server.cli("logs", "engine").stdout[-20000:])
        server.close()


def begin(server, pool, question, header, events):
    answer = Answer()
    return answer, pool.submit(answer.read, client_of(server), question, headers={header: str(events)})


class StreamCases:
    engine_process = None  # a part of the name of the process that runs the model

    @pytest.fixture
    def pool(self):
        with ThreadPoolExecutor(MOST_STREAMS) as pool:
            yield pool

    def engine(self, server):
        children = psutil.Process(server.wait()).children(recursive=True)
        return next(each for each in children if self.engine_process in each.name())

    def cut_at_every_event(self, server, pool, question, expected, kills_engine, one_at_a_time=False):
        """There is a stream for each place, and by default one kill cuts them all."""
        undisturbed = Answer().read(client_of(server), question)
        assert expected(undisturbed.choices[0]) and undisturbed.events <= MOST_STREAMS, undisturbed
        places = range(1, undisturbed.events + 1)  # a stream with no event is simply sent again, and would stall again
        groups = [[place] for place in places] if one_at_a_time else [places]
        cuts = sum(self.cut_at(server, pool, question, group, kills_engine, undisturbed) for group in groups)
        assert cuts > len(places) / 2

    def cut_at(self, server, pool, question, places, kills_engine, undisturbed):
        """Gives the number of streams that the kill has cut."""
        streams = {place: begin(server, pool, question, "X-Hold", place) for place in places}

        def unfinished():
            return sum(not reading.done() for _, reading in streams.values())

        def all_held():  # an engine joins events when its server falls behind, and such a stream ends early
            held = [answer.events == place or reading.done() for place, (answer, reading) in streams.items()]
            return all(held) and server.worker()["requests"]["running"] == unfinished()

        wait_for(all_held, "the streams to reach their places")
        if cuts := unfinished():
            os.kill(self.engine(server).pid if kills_engine else server.wait(), signal.SIGKILL)
        for _, reading in streams.values():
            reading.result().assert_same(undisturbed)
        return cuts

    def cut_for_good(self, server, pool, question):
        answer, reading = begin(server, pool, question, "X-Hold", 3)
        wait_for(lambda: answer.events == 3, "three events")
        server.kill_worker()
        with pytest.raises(openai.APIError, match="could not finish"):
            reading.result()

    def test_one_stream_outlives_many_kills_and_a_restart(self, server, pool):
        undisturbed = Answer().read(client_of(server), STORY)
        answer, reading = begin(server, pool, STORY, "X-Hold-Always", 2)
        for events in range(2, undisturbed.events + 1, 2):
            wait_for(lambda events=events: answer.events == events or reading.done(), "two more events")
            if events == 4:
                server.cli("restart", "engine", timeout=600)
            elif not reading.done():
                server.kill_worker()
        reading.result().assert_same(undisturbed)

    def test_a_stream_goes_on_after_the_engine_has_hung(self, server, pool):
        question = STORY | {"max_tokens": 200 if HAS_GPU else 40, "ignore_eos": True}
        engine = self.engine(server)
        answer, reading = begin(server, pool, question, "X-Hold", -1)
        wait_for(lambda: answer.events > 2, "a part of the answer")
        engine.suspend()
        assert reading.result().tokens() == question["max_tokens"]
        assert server.log().count("it hung") == 1

    def test_a_stream_that_kills_every_successor_is_refused(self, server, pool):
        deaths = server.worker()["deaths"]
        for _ in range(2):
            with pytest.raises(openai.APIError) as raised:
                begin(server, pool, STORY | {"prompt": "poison"}, "X-Die", 3)[1].result()
            assert raised.value.code == "request_kills_worker"
        assert Answer().read(client_of(server), STORY).tokens() == 10
        assert server.worker()["deaths"] == deaths + 4

    def test_a_client_neither_sees_nor_gives_a_journal(self, server):
        body = STORY | {"stream": True, "temperature": 0, "stoker_journal": [{"opening": ""}, [0, 0, [10**9]]]}
        response = server.http.post("/v1/completions", json=body, headers={"Stoker-Journal": "resume"})
        assert all(line.startswith("data: ") for line in response.text.splitlines() if line)
        assert "stoker" not in response.text and '"finish_reason":"length"' in response.text

    @pytest.mark.parametrize("move", [["park"], MIGRATE], ids=["park", "migrate"])
    def test_a_park_or_a_migration_cuts_no_stream(self, server, pool, move):
        question = STORY | {"max_tokens": 200 if HAS_GPU else 40, "ignore_eos": True}
        undisturbed = Answer().read(client_of(server), question)
        answer, reading = begin(server, pool, question, "X-Hold", -1)
        wait_for(lambda: answer.events > 2, "a part of the answer")
        server.cli(*move, "engine", timeout=600)
        reading.result().assert_same(undisturbed)
        Answer().read(client_of(server), question).assert_same(undisturbed)
