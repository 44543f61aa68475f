"""No process that is stopped, or never answers, holds a worker up for good."""

import os
import signal
import sys
from pathlib import Path

import pytest
from support.server import is_running, wait_for

LOGS_AFTER_ITS_ANSWER = """
import http.server, os, select
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500)
        self.send_header("Content-Length", "0")
        self.end_headers()
        select.select([self.connection], [], [])  # until the supervisor has read the answer and hung up
        print("Traceback: the real cause")
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


@pytest.mark.parametrize("spare", ["standby", "parked"])
def test_a_spare_that_is_stopped_is_replaced(program, spare):
    server = program(stall_timeout="1s", recovery=[spare])
    active = server.wait(**{spare: 1})
    stopped = server.worker()["instances"][1]["pid"]
    os.kill(stopped, signal.SIGSTOP)
    assert server.wait(**{spare: 1}, without=[stopped]) == active and not is_running(stopped)


def test_a_recovery_passes_over_a_stopped_spare_at_once(engine):
    server = engine(stall_timeout="1h", driver_timeout="1h", recovery=["parked"])
    server.wait(parked=1)
    (spare,) = server.pids("standby", "parked")
    os.kill(spare, signal.SIGSTOP)
    wait_for(lambda: "State:\tT" in Path(f"/proc/{spare}/status").read_text(), "the stop")
    recovery = server.kill_worker()
    assert recovery["route"] == "cold" and "stopped by a signal" in recovery["skipped"]["parked"]


def test_a_restored_copy_that_does_not_get_ready_yields_to_the_next_route(program, tmp_path):
    server = program(recovery=["snapshot"], start_timeout="1h")
    (tmp_path / f"sick-{server.get()['birth']}").touch()
    recovery = server.kill_worker()
    assert recovery["route"] == "cold" and "did not get ready after its restore" in recovery["skipped"]["snapshot"]


def test_a_program_whose_warm_up_fails_has_time_to_log_why(program):
    command = [sys.executable, "-S", "-c", LOGS_AFTER_ITS_ANSWER]
    server = program(command=command, ready="tcp", warmup=[{"path": "/warm"}], restart_limit=0)
    assert "status 500" in wait_for(lambda: server.events("failed"), "the failure")[0]["message"]
    assert "the real cause" in server.cli("logs", "app").stdout
