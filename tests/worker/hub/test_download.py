"""stoker-model with hub names, against a hub on loopback."""

import json
import os
import pty
import re
import subprocess
import threading
from pathlib import Path

import pytest
from support.mock_hub import MODEL, MockHub
from support.models import seeded_model, stoker_model
from support.paths import LIBEXEC, SMOLLM

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub():
    hub = MockHub(seeded_model("tiny-llama"))
    yield hub
    hub.close()


@pytest.fixture
def env(hub, tmp_path):
    """Nothing of the real environment: no token, no cache and no proxy."""
    return {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url() + "/"}


@pytest.fixture
def repository(tmp_path):
    return tmp_path / ".cache/huggingface/hub/models--acme--tiny"


def contents(report):
    assert "error" not in report, report
    return {Path(file).name: Path(file).read_bytes() for file in report["files"]}


def start(env, stderr):
    return subprocess.Popen([LIBEXEC / "stoker-model", MODEL, "/"], env=env, stdout=subprocess.PIPE, stderr=stderr)


def test_downloads_only_what_is_needed_in_the_layout_of_huggingface_hub(hub, env, repository):
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    needed = dict(hub.files)
    hub.files |= {"pytorch_model.bin": b"pickle", "README.md": b"# Tiny"}
    report = stoker_model(MODEL, env=env)
    assert contents(report) == needed
    assert report["folder"] == str(repository / "snapshots" / hub.commit)
    assert os.readlink(Path(report["folder"]) / WEIGHTS) == f"../../blobs/{hub.etag(WEIGHTS)}"
    assert try_to_load_from_cache(MODEL, WEIGHTS, cache_dir=repository.parent) in report["files"]
    scan = scan_cache_dir(repository.parent)
    assert (scan.warnings, scan.size_on_disk) == ([], sum(map(len, needed.values())))


def test_a_complete_copy_is_used_without_a_request_and_a_lost_blob_is_fetched_again(hub, env, repository):
    report = stoker_model(MODEL, env=env)
    hub.requests.clear()
    assert stoker_model(MODEL, env=env) == report
    assert stoker_model(MODEL, env=env | {"HF_HUB_OFFLINE": "1"}) == report
    (repository / "blobs" / hub.etag(WEIGHTS)).unlink()
    assert "HF_HUB_OFFLINE" in stoker_model(MODEL, env=env | {"HF_HUB_OFFLINE": "True"})["error"]
    assert hub.requests == []
    assert contents(stoker_model(MODEL, env=env)) == hub.files
    assert {request.name for request in hub.requests if request.method == "GET"} == {WEIGHTS}


def test_a_folder_of_the_same_name_comes_first(hub, env, tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / MODEL).symlink_to(seeded_model("tiny-llama"))
    assert stoker_model(MODEL, tmp_path, env=env)["folder"] == str(tmp_path / MODEL)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/xdg"}, "xdg/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/xdg", "HF_HOME": "~/höme"}, "höme/hub"),
        ({"HF_HOME": "~/home", "HF_HUB_CACHE": "~/a cache/"}, "a cache"),
    ],
)
def test_the_environment_chooses_the_cache(env, tmp_path, variables, cache):
    assert Path(stoker_model(MODEL, env=env | variables)["folder"]).parents[2] == tmp_path / cache


def shard(hub, name):
    hub.files[name] = hub.files.pop(WEIGHTS)
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"all": name}}).encode()


def test_shards_are_found_through_the_index(hub, env):
    shard(hub, "part #1 of 1?.safetensors")
    assert contents(stoker_model(MODEL, env=env)) == hub.files


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_and_not_to_where_it_redirects(hub, env, repository, source):
    hub.token = "hf_example"
    refusal = stoker_model(MODEL, env=env)
    assert refusal["bad_input"] and "gated" in refusal["error"]
    if source == "variable":
        env["HF_TOKEN"] = hub.token
    else:
        repository.parents[1].mkdir(parents=True, exist_ok=True)
        (repository.parents[1] / "token").write_text(hub.token + "\r\n")
    assert contents(stoker_model(MODEL, env=env)) == hub.files
    assert [request.authorization for request in hub.requests if request.server == "store"] == [None]


def test_a_token_with_a_line_break_is_neither_sent_nor_shown(hub, env):
    error = stoker_model(MODEL, env=env | {"HF_TOKEN": "hf_example\nmore"})["error"]
    assert "HF_TOKEN" in error and "hf_example" not in error
    assert hub.requests == []


def test_a_broken_connection_is_resumed(hub, env):
    hub.send_weights = lambda handler, body: handler.wfile.write(body[:600_000])
    assert contents(stoker_model(MODEL, env=env)) == hub.files
    assert [request.range for request in hub.downloads()] == [None, "bytes=600000-", "bytes=1200000-"]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_failed_download_is_continued_by_the_next_run(hub, env, honours_ranges):
    send_all = hub.send_weights
    hub.send_weights = lambda handler, body: handler.wfile.write(b"" if handler.headers["Range"] else body[:1000])
    failure = stoker_model(MODEL, env=env)
    assert WEIGHTS in failure["error"] and not failure["bad_input"]

    hub.send_weights, hub.honours_ranges, hub.requests = send_all, honours_ranges, []
    assert contents(stoker_model(MODEL, env=env)) == hub.files
    assert [request.range for request in hub.downloads()] == ["bytes=1000-"] + ([] if honours_ranges else [None])


@pytest.mark.parametrize("difference", [-1, 1])
def test_a_file_of_the_wrong_size_is_not_kept(hub, env, difference):
    hub.weights_headers = {"X-Linked-Size": len(hub.files[WEIGHTS]) + difference}
    assert "another size" in stoker_model(MODEL, env=env)["error"]
    hub.weights_headers = {}
    assert contents(stoker_model(MODEL, env=env)) == hub.files
    assert hub.downloads()[-1].range is None


@pytest.mark.parametrize(("suffix", "downloads"), [(".incomplete", 1), (".stoker.incomplete", 2)])
def test_a_partial_file_with_holes_does_not_reach_the_cache(hub, env, repository, suffix, downloads):
    (repository / "blobs").mkdir(parents=True)
    (repository / "blobs" / (hub.etag(WEIGHTS) + suffix)).write_bytes(bytes(500_000))
    assert contents(stoker_model(MODEL, env=env)) == hub.files
    assert len(hub.downloads()) == downloads


def test_a_file_with_the_wrong_hash_is_not_kept(hub, env, repository):
    hub.send_weights = lambda handler, body: handler.wfile.write(body[:-1] + bytes([body[-1] ^ 1]))
    assert "SHA-256" in stoker_model(MODEL, env=env)["error"]
    assert list((repository / "blobs").glob(hub.etag(WEIGHTS) + "*")) == []


def test_a_busy_server_is_asked_again_after_the_time_that_it_names(hub, env):
    hub.refusals = {"hub": [(502, {}), (429, {"RateLimit": '"api";r=0;t=0'})], "store": [(503, {"Retry-After": 0})] * 4}
    with start(env, subprocess.PIPE) as process:
        report, log = process.communicate()
    assert contents(json.loads(report)) == hub.files
    waits = re.findall(r"HTTP (\d+); trying again in (\d+) s", log.decode())
    assert waits == [("502", "1"), ("429", "0")] + [("503", "0")] * 4


@pytest.mark.parametrize("server", ["hub", "store"])
def test_a_server_that_stays_busy_is_given_up(hub, env, server):
    hub.refusals[server] = [(429, {"Retry-After": 0})] * 7
    report = stoker_model(MODEL, env=env)
    assert "HTTP 429" in report["error"] and not report["bad_input"]
    assert len(hub.refusals[server]) == 1


def test_a_file_too_large_for_the_disk_is_not_begun(hub, env):
    hub.weights_headers = {"X-Linked-Size": 2**60}
    assert "make room or set HF_HOME" in stoker_model(MODEL, env=env)["error"]
    assert hub.downloads() == []


def test_a_second_process_waits_for_the_first_and_downloads_nothing(hub, env):
    begun, released = threading.Event(), threading.Event()

    def send_when_released(handler, body):
        begun.set()
        released.wait(60)
        handler.wfile.write(body)

    hub.send_weights = send_when_released
    with start(env, subprocess.DEVNULL) as first:
        assert begun.wait(60)
        with start(env, subprocess.PIPE) as second:
            notice = second.stderr.readline()
            released.set()
            reports = [json.loads(process.stdout.read()) for process in (first, second)]
    assert b"waiting for another process" in notice
    assert contents(reports[0]) == contents(reports[1]) == hub.files
    assert len(hub.downloads()) == 1


@pytest.mark.parametrize("place", ["commit", "etag", "shard"])
def test_names_from_the_server_cannot_leave_the_cache(hub, env, tmp_path, place):
    outside = str(tmp_path / "outside.safetensors")
    if place == "commit":
        hub.commit = outside
    elif place == "etag":
        hub.weights_headers = {"X-Linked-ETag": outside}
    else:
        shard(hub, outside)
    error = stoker_model(MODEL, env=env)["error"]
    assert ("in the same folder" if place == "shard" else "no valid commit, ETag and size") in error
    assert {path.name for path in tmp_path.iterdir()} <= {".cache"}


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub, env):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert '"gpt2"' in stoker_model(MODEL, env=env)["error"]
    assert hub.downloads() == []


@pytest.mark.parametrize(
    ("missing", "words"),
    [("config.json", "no such model"), ("tokenizer.json", "lacks tokenizer.json"), (WEIGHTS, "no weights as")],
)
def test_a_missing_file_is_named(hub, env, missing, words):
    del hub.files[missing]
    report = stoker_model(MODEL, env=env)
    assert report["bad_input"] and words in report["error"]


def test_an_unknown_name_is_bad_input_and_a_hub_that_is_down_is_not(hub, env, tmp_path):
    unknown = stoker_model("acme/tinny", env=env)
    assert unknown["bad_input"] and "acme/tinny is not a folder" in unknown["error"]
    assert list(tmp_path.iterdir()) == []
    hub.close()
    down = stoker_model(MODEL, env=env)
    assert not down["bad_input"] and hub.url() in down["error"]


def test_progress_is_a_bar_on_a_terminal_and_plain_lines_elsewhere(hub, env, tmp_path):
    with start(env | {"HF_HOME": str(tmp_path / "piped")}, subprocess.PIPE) as process:
        lines = process.communicate()[1]
    assert b"downloading model.safetensors: 0% of 1.4 MiB\n" in lines and b"\r" not in lines

    screen, terminal = pty.openpty()
    with start(env, terminal) as process, open(screen, "rb", buffering=0) as shown:
        os.close(terminal)
        drawn = b""
        while b"\r[####################] model.safetensors  100% of 1.4 MiB" not in drawn:
            drawn += shown.read(4096)  # raises once the program has ended
        assert contents(json.loads(process.stdout.read())) == hub.files


@pytest.mark.slow
def test_the_real_hub_gives_the_files_that_huggingface_hub_gets(tmp_path, smollm):
    report = stoker_model(SMOLLM, env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": ""})
    assert WEIGHTS in contents(report)
    for file in map(Path, report["files"]):
        assert file.is_relative_to(tmp_path)
        assert file.resolve().name == (smollm / file.name).resolve().name
        assert file.read_bytes() == (smollm / file.name).read_bytes()
