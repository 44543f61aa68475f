"""What people type and watch: `top`, completion, and the commands that pass their work on."""

import json
import os
import re
import select
import shutil
import signal
import subprocess
import termios

import pytest
from support.models import seeded_model
from support.paths import ROOT, STOKER
from support.server import PATIENCE_S, Server, stoker


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One that has recovered once, from its snapshot."""
    flags = ["--name", "chat", "--port", 0, "--device", "cpu", "--recovery", "snapshot", "--kv-cache", "16MiB"]
    server = Server(tmp_path_factory.mktemp("terminal") / "state", "serve", seeded_model(), *flags)
    try:
        server.kill_worker()
        yield server
    finally:
        server.close()


def read_to(keyboard, wanted):
    shown = b""
    while wanted not in shown:
        assert select.select([keyboard], [], [], PATIENCE_S)[0], shown
        shown += os.read(keyboard, 4096)


def test_a_long_command_shows_its_time_on_a_terminal(server):
    keyboard, terminal = os.openpty()
    os.kill(server.pid, signal.SIGSTOP)
    try:
        command = subprocess.Popen([STOKER, "wake", "chat", "--state-dir", server.state], stderr=terminal)
        read_to(keyboard, b"wake chat: 1 s")
    finally:
        os.kill(server.pid, signal.SIGCONT)
    assert command.wait(PATIENCE_S) == 0
    os.close(keyboard)
    os.close(terminal)


def test_status_is_short_and_verbose_adds_phases_and_unused_routes(program):
    server = program(recovery=["snapshot", "standby"], standby=0)
    server.kill_worker()
    brief, verbose = (server.cli("status", *flags).stdout for flags in ([], ["--verbose"]))
    assert re.findall(r"^  (\w+)", brief, re.MULTILINE) == ["command", "replica", "requests", "routes", "recovered"]
    assert f"pid {server.wait()}\n" in brief and "snapshot, then cold start\n" in brief
    assert "standby" not in brief and "criu" not in brief
    assert re.search(r"standby +not available: none is configured", verbose) and re.search(r"criu [\d.]+", verbose)


def test_text_says_whether_a_worker_or_a_spare_is_parked(program):
    server = program(recovery=["parked"])
    server.wait(parked=1)
    server.kill_worker()
    server.wait(parked=1)
    texts = [server.cli(*command).stdout for command in (["status"], ["park", "app"], ["status", "-v"], ["top"])]
    texts += [server.cli(*command).stdout for command in (["wake", "app"], ["events"])]
    assert "by parked spare in" in texts[0] and "app: parked worker" in texts[1] and "parked spare in" not in texts[4]
    for text in texts:
        assert not re.search(r"parked(?! (spare|(the )?worker))", text, re.IGNORECASE), text


def test_top_prints_one_frame_into_a_pipe(server):
    frame = server.cli("top").stdout
    assert "\x1b" not in frame
    assert re.search(r"^chat +ready +cpu +1/1 ", frame, re.MULTILINE)
    assert re.search(r"^cpu +chat +weights +[\d.]+ \w+ +#+$", frame, re.MULTILINE)
    assert re.search(r"Z +chat +snapshot in [\d.]+ ms", frame)
    assert server.ask("top")["recoveries"] == server.events("recovery")


@pytest.mark.parametrize("key", [b"q", b"\x03"])
def test_top_gives_the_terminal_back(server, key):
    keyboard, terminal = os.openpty()
    mode = termios.tcgetattr(terminal)
    command = ["setsid", "--ctty", STOKER, "top", "--state-dir", server.state]
    top = subprocess.Popen(command, stdin=terminal, stdout=terminal)
    try:
        read_to(keyboard, b"q quits")
        assert termios.tcgetattr(terminal) != mode
        os.write(keyboard, key)
        read_to(keyboard, b"\x1b[?25h\x1b[?1049l")
        assert top.wait(PATIENCE_S) == 0
        assert termios.tcgetattr(terminal) == mode
    finally:
        top.kill()
        os.close(keyboard)
        os.close(terminal)


def test_a_snapshot_is_exported_imported_compared_and_pruned(server, tmp_path):
    (snapshot,) = server.snapshots()
    server.cli("snapshot", "export", snapshot["id"], tmp_path / "archive")

    def elsewhere(*arguments, **options):
        return stoker("snapshot", *arguments, "--json", "--state-dir", tmp_path / "other", **options)

    assert json.loads(elsewhere("import", tmp_path / "archive").stdout)["id"] == snapshot["id"]
    assert json.loads(elsewhere("diff", snapshot["id"], snapshot["id"][:4]).stdout) == {"differences": []}
    for sparing in [[], ["--keep", 0, "--older-than", "1d"], ["--keep", 0, "--worker", "other"]]:
        assert json.loads(elsewhere("prune", *sparing).stdout) == {"removed": []}
    assert "--older-than" in elsewhere("prune", "--older-than", "soon", expect=2).stderr
    assert json.loads(elsewhere("prune", "--keep", 0).stdout) == {"removed": [snapshot["id"]]}


def test_there_is_nothing_to_reload_without_a_file(server):
    assert "stoker serve" in server.cli("reload", expect=2).stderr


def test_bash_completes_commands_flags_workers_and_snapshots(server):
    script = """source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
                _stoker "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[*]}" """

    def complete(*words):
        command = ["bash", "-c", script, ROOT / "packaging/stoker.bash", STOKER, *words]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()

    assert complete("sta") == ["start", "status"]
    assert complete("snapshot", "i") == ["import", "inspect"]
    assert complete("logs", "chat", "--f") == ["--follow"]
    assert complete("bench", "recovery", "--sv") == ["--svg"]
    assert complete("serve", "--name", "") == complete("scale", "--state-dir", server.state, "chat", "") == []
    assert complete("logs", "--state-dir", server.state, "-n", "5", "-f", "") == ["chat"]
    assert complete("--state-dir", server.state, "restart", "") == ["chat"]
    assert complete("snapshot", "rm", "--state-dir", server.state, "") == [server.snapshots()[0]["id"]]


def test_a_benchmark_gets_its_arguments_untouched(tmp_path, monkeypatch):
    for folder in ["bin", "libexec/stoker"]:
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr("support.server.STOKER", shutil.copy(STOKER, tmp_path / "bin"))
    bench = tmp_path / "libexec/stoker/stoker-bench"
    bench.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    bench.chmod(0o755)

    arguments = ["--help", "a b", "--", "", "--json"]
    assert stoker("--json", "bench", "serve", *arguments).stdout.splitlines() == ["serve", "--json", *arguments]
    assert "without the CUDA toolkit" in stoker("bench", "kernels", expect=1).stderr
    stoker("bench", "nothing", expect=2)


@pytest.mark.parametrize("command", ["restart", "snapshot prune", "bench serve"])
def test_a_usage_error_points_to_the_commands_own_help(command):
    assert f"see `stoker {command} --help`" in stoker(*command.split(), "--no-such-flag", expect=2).stderr
