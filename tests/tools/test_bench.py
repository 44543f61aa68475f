"""`stoker bench recovery` and `serve`: that what they report makes sense, whatever the speed."""

import json
import os
import signal
import statistics
import subprocess
import sys
from xml.etree import ElementTree

import psutil
import pytest
from support.models import seeded_model, stoker_model
from support.paths import PATH_WITH_THIS_PYTHON, STOKER
from support.server import PATIENCE_S, is_running, stoker, write_config

ROUTES = ["cold", "snapshot", "parked", "standby"]
START_MS = 200
BALLAST_MB = 20

# Slow to start, and its answers have an id that differs each time. With FORGET, the answer depends on the process.
PROGRAM = f"""
import json, os, socket, sys, time
time.sleep({START_MS / 1000})
ballast = os.urandom({BALLAST_MB * 10**6}) if "BALLAST" in os.environ else b""
text = os.urandom(8).hex() if "FORGET" in os.environ else open("answer.txt").read()
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
while True:
    with server.accept()[0] as client:
        if client.recv(65536):
            body = json.dumps({{"id": time.time(), "choices": [text]}})
            head = f"HTTP/1.1 200 OK\\r\\nConnection: close\\r\\nContent-Length: {{len(body)}}\\r\\n\\r\\n"
            client.sendall((head + body).encode())
"""
COMMAND = [sys.executable, "-S", "program.py", "${PORT}"]


@pytest.fixture
def bench(tmp_path):
    """Runs a benchmark, checks that it left nothing behind, and returns its rows."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "answer.txt").write_text("the answer")

    def bench(name, *arguments, expect=0, env=None, cwd=tmp_path):
        state = tmp_path / "new" / "state"
        flags = ["--json", "--device", "cpu", "--state-dir", state]
        result = stoker("bench", name, *flags, *arguments, expect=expect, env=os.environ | (env or {}), cwd=cwd)
        assert not state.parent.exists()
        assert not [
            each for each in psutil.process_iter(["cmdline"]) if str(state) in " ".join(each.info["cmdline"] or [])
        ]
        return json.loads(result.stdout)["rows"]

    return bench


def samples(row, figure):
    return row["figures"][figure]["samples"]


def assert_phases_add_up(row):
    """The supervisor's phases fit inside the client's time, and with the rest they are all of it."""
    assert min(row["phases"]["rest"]["samples"]) > 0
    total = sum(sum(phase["samples"]) for phase in row["phases"].values())
    assert total == pytest.approx(sum(samples(row, "first token")), abs=0.5)


def assert_moves_make_sense(wake, swap, migrate):
    assert [len(samples(wake, name)) for name in ["first park", "later park", "first token"]] == [1, 2, 2]
    weights_mb = stoker_model(seeded_model())["weights_bytes"] / 1e6
    columns = [samples(wake, name) for name in ["regions copied back", "regions' rate", "first token"]]
    for mb, rate, ms in zip(*columns, strict=True):
        assert weights_mb < mb < weights_mb + 1 and mb / rate < ms  # of the KV cache, only the pages in use
    assert_phases_add_up(wake)
    rates, times = (samples(wake, f"{name}, straight after a park") for name in ["regions' rate", "first token"])
    assert [weights_mb / rate < ms for rate, ms in zip(rates, times, strict=True)] == [True, True]
    assert_phases_add_up(swap)
    assert len(samples(swap, "first token")) == 2 and "room" in swap["phases"]
    for device in ["cpu:1", "cpu:0"]:
        assert samples(migrate, f"longest gap, moving to {device}")[0] > 0
        assert len(samples(migrate, f"whole migration to {device}")) == 1


def test_recovery_of_the_engine(bench):
    rows = bench("recovery", seeded_model(), "--runs", 2, "--context", "100,1k")
    assert_moves_make_sense(*(rows.pop(name) for name in ["wake", "swap", "migrate"]))
    loaded = rows.pop("under-load")
    assert len(samples(loaded, "recovery")) == 2 and samples(loaded, "streams that ended whole")[0] >= 64
    assert "growth of the supervisor's memory" in loaded["figures"]
    streams = [f"{route}-stream" for route in ROUTES]
    assert set(rows) == {"first-start", "new-supervisor", "decode", "image", "plain", *ROUTES, *streams}

    for name in ["first-start", "new-supervisor", *ROUTES]:
        figure = rows[name]["figures"]["first token"]
        assert len(figure["samples"]) == 2
        assert figure["median"] == pytest.approx(statistics.median(figure["samples"]))
        assert figure["worst"] == max(figure["samples"])
        assert_phases_add_up(rows[name])
        assert ("criu" in rows[name]["phases"]) == (name in ("snapshot", "new-supervisor"))
        assert ("warm_up" in rows[name]["phases"]) == (name in ("cold", "first-start"))
        assert ("canary" in rows[name]["phases"]) == (name != "standby")

    for route in ROUTES:
        figures = rows[f"{route}-stream"]["figures"]
        for context in (100, 1024):
            assert len(figures[f"longest gap at {context} tokens, killed"]["samples"]) == 2
            assert f"median gap at {context} tokens, undisturbed" in figures
            assert (f"longest gap at {context} tokens, making the spare" in figures) == (route in ("parked", "standby"))

    weights_bytes = stoker_model(seeded_model())["weights_bytes"]
    config = json.loads((seeded_model() / "config.json").read_text())
    step_bytes = weights_bytes - 2 * config["vocab_size"] * config["hidden_size"]
    rate = rows["decode"]["figures"]["rate at 100 tokens"]
    assert rate["worst"] == min(rate["samples"])
    assert samples(rows["decode"], "weights read") == pytest.approx(
        [step_bytes * each / 1e9 for each in rate["samples"]]
    )

    # Only the plain method's image holds the weights.
    assert samples(rows["image"], "image size")[0] < weights_bytes / 1e6 < samples(rows["plain"], "image size")[0]
    assert len(samples(rows["plain"], "first token")) == 2


def test_recovery_of_a_command(bench):
    rows = bench("recovery", "--runs", 1, "--request", "/ask", "--", *COMMAND)
    assert set(rows) == {"first-start", "new-supervisor", "image", "plain", "wake", "alone", *ROUTES}
    for name in ["first-start", "new-supervisor", "wake", *ROUTES]:
        assert_phases_add_up(rows[name])
    assert samples(rows["cold"], "first token")[0] > START_MS
    assert samples(rows["first-start"], "first token")[0] > START_MS
    assert samples(rows["alone"], "first token")[0] > START_MS
    assert "criu" in rows["plain"]["phases"]


@pytest.mark.parametrize("same_model", [True, False])
def test_the_engine_is_compared_with_another_openai_server(bench, tmp_path, same_model):
    model = seeded_model() if same_model else seeded_model("tiny-qwen3")
    other = [STOKER, "serve", model, "--device", "cpu", "--recovery", "cold", "--port", "${PORT}"]
    canary = {"path": "/v1/completions", "body": '{"prompt": [5], "max_tokens": 1, "temperature": 0}'}
    theirs = {"command": [*other, "--state-dir", tmp_path / "other"], "canary": canary}
    config = write_config(tmp_path / "stoker.toml", {"ours": {"model": seeded_model()}, "theirs": theirs})
    flags = ["--worker", "ours", "--plain-worker", "theirs", "--only", "alone=1", "--loads", "1:20:8,3:5:4"]
    row = bench("serve", "-c", config, *flags, expect=0 if same_model else 1)["alone"]
    assert (samples(row, "equal first tokens") == [100]) == same_model
    assert "warm caches" not in row["title"], "the other server has not run before"
    assert same_model or "answer differently" in row["failure"]
    for load in ("1 x 20 in, 8 out", "3 x 5 in, 4 out"):
        ours, alone, ratio = (samples(row, f"{load}: {who}") for who in ("under Stoker", "alone", "Stoker over alone"))
        assert ratio == [pytest.approx(ours[0] / alone[0])]


def test_a_config_file_keeps_its_meaning_from_another_folder(bench, tmp_path):
    lean = {"command": COMMAND, "canary": {"path": "/ask", "pointer": "/choices/0"}, "depends_on_files": "answer.txt"}
    lean |= {"path_prefix": "/lean", "standby": 2, "env": {"ODD": 'a "quoted" \\ line\nand é'}}
    workers = {"lean": lean, "heavy": {"command": COMMAND, "canary": "/ask", "env": {"BALLAST": "1"}}}
    config = write_config(tmp_path / "stoker.toml", workers, api_key="secret")
    flags = ["--worker", "lean", "--plain-worker", "heavy", "--only", "snapshot=2,image,plain"]
    rows = bench("recovery", "-c", config, *flags, cwd="/")
    assert list(rows) == ["image", "snapshot", "plain"]
    assert len(samples(rows["snapshot"], "first token")) == 2
    assert samples(rows["image"], "image size")[0] < BALLAST_MB < samples(rows["plain"], "image size")[0]


def test_another_answer_is_a_failure_and_not_a_time(bench):
    flags = ["--request", "/ask", "--only", "cold,snapshot", "--runs", 1]
    rows = bench("recovery", *flags, "--", *COMMAND, env={"FORGET": "1"}, expect=1)
    assert "the answer is" in rows["cold"]["failure"] and not rows["cold"]["figures"]
    assert rows["snapshot"]["failure"] is None


def test_rows_that_need_a_missing_criu_fail_and_the_others_run(bench):
    flags = ["--only", "new-supervisor,snapshot,standby,plain", "--runs", 1]
    rows = bench("recovery", seeded_model(), *flags, env={"STOKER_CRIU": "/nonexistent/criu"}, expect=1)
    for name in ("new-supervisor", "snapshot", "plain"):
        assert "/nonexistent/criu" in rows[name]["failure"] and not rows[name]["figures"]
    assert rows["standby"]["failure"] is None and samples(rows["standby"], "first token")


def test_a_program_that_cannot_start_fails_each_row_with_its_words(bench):
    flags = ["--request", "/ask", "--only", "first-start,cold,plain"]
    rows = bench("recovery", *flags, "--", "sh", "-c", "echo no licence; exit 3", expect=1)
    assert len(rows) == 3
    for row in rows.values():
        assert "no licence" in row["failure"]


def test_serve(bench):
    flags = ["--streams", 4, "--prompt-tokens", 70, "--output-tokens", 20, "--prefix-tokens", 300]
    flags += ["--open-streams", 300, "--long-prompt-tokens", 1000]
    rows = bench("serve", seeded_model(), "--runs", 1, *flags)
    value = {name: figure["median"] for row in rows.values() for name, figure in row["figures"].items()}

    assert stoker_model(seeded_model())["weights_bytes"] / 1e6 < value["one replica"] < value["four replicas"]
    assert value["four over one"] == pytest.approx(value["four replicas"] / value["one replica"])
    assert value["four over one"] < 4
    assert 1000 * 4 * 20 / value["output"] > value["slowest first token"] >= value["median first token"] > 0
    assert value["constrained over free"] == pytest.approx(value["constrained"] / value["free"])
    assert value["miss over hit"] == pytest.approx(value["first token, miss"] / value["first token, hit"])
    assert value["held at once"] == 300
    assert value["longest gap, beside the prompts"] >= value["median gap, beside the prompts"] >= 0
    assert value["prompts read"] > 0 and rows["long-prompts"]["title"].endswith("4 of 1000 tokens")
    for batch in (", batch 1", ", batch 4"):
        assert value["supervisor's CPU for a step" + batch] > 0
        ratio = value["step through HTTP" + batch] / value["step of the engine alone" + batch]
        assert value["added to a step" + batch] == pytest.approx(100 * (ratio - 1))


def test_the_engines_flags_reach_the_worker(bench):
    flags = ["--only", "long-prompts=1", "--long-prompt-tokens", 64]
    assert "max_step_tokens" in stoker("bench", "serve", seeded_model(), "--max-step-tokens", -1, expect=2).stderr
    rows = bench("serve", seeded_model(), *flags, "--max-step-tokens", 16, "--quantize", "none", "--decode-sms", 0)
    assert samples(rows["long-prompts"], "prompts read")


def test_a_shared_snapshot_folder_is_neither_used_nor_changed(bench, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir(mode=0o700)
    flags = ["--only", "first-start=2,image"]  # the second start would fail if it found the first one's snapshot
    rows = bench("recovery", seeded_model(), *flags, env={"STOKER_SNAPSHOT_DIR": str(shared)})
    assert samples(rows["image"], "image size") and not list(shared.iterdir())


def test_a_run_draws_the_rows_that_worked(bench, tmp_path):
    flags = ["--request", "/ask", "--only", "cold=1,snapshot=1,image", "--svg", "chart.svg"]
    bench("recovery", *flags, "--", *COMMAND, env={"FORGET": "1", "PATH": PATH_WITH_THIS_PYTHON}, expect=1)
    texts = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"snapshot:", "CRIU", "Failed, and left out: cold"} < set(texts) and "cold:" not in texts
    assert "on the CPU" in " ".join(texts) and "'${PORT}'" in " ".join(texts)


def test_an_interrupt_reports_what_there_is_and_leaves_only_the_users_files(tmp_path):
    own = tmp_path / "snapshots" / "mine"
    own.parent.mkdir()
    own.write_text("kept")
    command = [STOKER, "bench", "recovery", seeded_model(), "--device", "cpu", "--state-dir", tmp_path]
    with subprocess.Popen(
        [*command, "--only", "standby=100000"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "first token" in line)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        table = process.communicate(timeout=PATIENCE_S)[0]
    assert process.returncode == 1
    assert (
        table.startswith(f"{seeded_model()} on the CPU") and "first token" in table and "FAILED: interrupted" in table
    )
    assert started and not any(is_running(each.pid) for each in started)
    assert sorted(tmp_path.rglob("*")) == [own.parent, own]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["recovery"], "give one of"),
        (["recovery", "MODEL", "--only", "stanby"], 'did you mean "standby"'),
        (["recovery", "MODEL", "--only", "cold=0"], "number of runs"),
        (["recovery", "MODEL", "--context", "many"], "--context"),
        (["recovery", "MODEL", "--device", "cuda:99"], "cuda:99"),
        (["recovery", "MODEL", "--request", "/ask"], "for a command"),
        (["recovery", "--", "true"], "give --request"),
        (["recovery", "--request", "/ask", "--only", "decode", "--", "true"], "for the built-in engine"),
        (["recovery", "MODEL", "--svg", "/no/such/folder/chart.svg"], "cannot write /no/such/folder"),
        (["recovery", "MODEL", "--quantize", "int4"], "int4"),
        (["recovery", "--request", "/ask", "--decode-sms", "8", "--", "true"], "for the built-in engine"),
        (["serve", "MODEL", "--loads", "8:128"], "STREAMS:PROMPT_TOKENS:OUTPUT_TOKENS"),
        (["serve", "MODEL", "--only", "alone"], "--plain-worker"),
        (["serve", "MODEL", "--svg", "chart.svg"], "`stoker bench recovery`"),
        (["serve", "/no/such/model"], "/no/such/model"),
    ],
)
def test_bad_usage_gets_one_line(tmp_path, arguments, words):
    arguments = [seeded_model() if each == "MODEL" else each for each in arguments]
    result = stoker("bench", *arguments, expect=2, env=os.environ | {"STOKER_STATE_DIR": str(tmp_path)})
    assert words in result.stderr and result.stderr.count("\n") == 1
    assert not result.stdout and not list(tmp_path.iterdir())
