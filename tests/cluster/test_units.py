"""The package and its units under systemd."""

import json

import pytest
from cluster.guide import MODEL, follow
from cluster.load import Load, client_of, complete
from cluster.machine import WORK, wait_for
from support.models import seeded_model

pytestmark = pytest.mark.timeout(3600)

PACKAGE = "build/packages/stoker_tested.deb"
CONFIG = """
[workers.chat]
model = "/srv/tiny"
kv_cache = "16MiB"

[workers.files]
command = ["python3", "-m", "http.server", "${PORT}", "--bind", "127.0.0.1", "--directory", "/srv/tiny"]
path_prefix = "/files"
canary = "/config.json"
"""


class Service:
    def __init__(self, machine):
        self.machine = machine
        self.url = machine.url_of("127.0.0.1:8000")

    def configure(self, text):
        self.machine.write("/etc/stoker/stoker.toml", text)

    def show(self, name):
        return self.machine.sh(f"systemctl show --value --property {name} stoker.service").stdout.strip()

    def workers(self):
        return json.loads(self.machine.sh("stoker status --json --state-dir /var/lib/stoker").stdout)["workers"]

    def snapshots(self):
        return {worker["name"]: worker["snapshot"] for worker in self.workers()}

    def answers(self):
        with client_of(self.url) as client:
            return complete(client), client.get("/files/config.json").raise_for_status().text

    def assert_restored_from(self, snapshots):
        starts = {worker["name"]: worker["last_recovery"] for worker in self.workers()}
        assert {name: start["route"] for name, start in starts.items()} == dict.fromkeys(snapshots, "snapshot"), starts
        assert {name: start["snapshot"] for name, start in starts.items()} == snapshots


@pytest.fixture(scope="module")
def installed(machine):
    (package,) = WORK.glob("stage/packages/*.deb")
    machine.feed(package, f"install -D /dev/stdin {PACKAGE}")
    machine.copy_folder(seeded_model(), MODEL)
    follow("Install the service", machine.sh)
    return Service(machine)


@pytest.fixture
def stopped(machine, installed):
    machine.sh("systemctl stop stoker.socket stoker.service; systemctl reset-failed")
    installed.configure(CONFIG)
    return installed


@pytest.fixture
def service(machine, stopped):
    machine.sh("systemctl enable --now stoker.socket stoker.service")
    wait_for(lambda: all(stopped.snapshots().values()), "the snapshots")
    return stopped


def test_the_guide_can_be_followed(machine, installed):
    follow("Change and restart the service", machine.sh)


def test_doctor_finds_every_route(machine, installed):
    report = json.loads(machine.sh("stoker doctor --json --state-dir /var/lib/stoker").stdout)
    assert all(route["available"] for route in report["routes"]), report


def test_a_start_returns_when_the_workers_serve(machine, stopped):
    machine.sh("systemctl start stoker.service && curl --fail --silent 127.0.0.1:8000/health/ready")
    assert [worker["state"] for worker in stopped.workers()] == ["ready", "ready"]


def test_a_bad_file_fails_the_start_once(machine, stopped):
    stopped.configure(CONFIG + "stanby = 1\n")
    assert machine.sh("systemctl start stoker.service", check=False).returncode != 0
    assert [stopped.show(name) for name in ["ActiveState", "ExecMainStatus", "NRestarts"]] == ["failed", "2", "0"]
    assert 'did you mean "standby"?' in machine.sh("journalctl --identifier stoker").stdout


def test_a_request_to_the_socket_starts_the_service(machine, stopped):
    machine.sh("systemctl start stoker.socket")
    assert stopped.show("ActiveState") == "inactive"
    assert all(stopped.answers())
    wait_for(lambda: stopped.show("ActiveState") == "active", "the service")


def test_a_reload_applies_a_good_file_and_refuses_a_bad_one(machine, service):
    pid = service.show("MainPID")
    with Load(service.url):
        service.configure(CONFIG.replace('"/srv/tiny"\n', '"/srv/tiny"\nreplicas = 2\n'))
        machine.sh("systemctl reload stoker")
        assert service.workers()[0]["replicas"] == 2
        service.configure("nonsense")
        assert machine.sh("systemctl reload stoker", check=False).returncode != 0
    assert (service.show("MainPID"), service.show("ActiveState")) == (pid, "active")


def test_a_restart_drops_no_request(machine, service):
    pid, snapshots = service.show("MainPID"), service.snapshots()
    with Load(service.url):
        machine.sh("systemctl restart stoker.service")
    assert service.show("MainPID") != pid
    service.assert_restored_from(snapshots)


def test_systemd_waits_for_a_drain_that_is_longer_than_its_own_limit(machine, stopped):
    stopped.configure('drain_timeout = "6s"\n' + CONFIG)
    machine.write("/run/systemd/system/stoker.service.d/hurry.conf", "[Service]\nTimeoutStopSec=3\n")
    machine.sh(r"""
        set -e; systemctl daemon-reload; systemctl start stoker
        exec 3<>/dev/tcp/127.0.0.1/8000
        printf 'POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n' >&3
        systemctl stop stoker""")
    result = stopped.show("Result")
    machine.sh("rm -r /run/systemd/system/stoker.service.d && systemctl daemon-reload")
    assert result == "success"


def test_an_upgrade_drops_no_request_and_keeps_the_process(machine, service):
    pid = service.show("MainPID")
    with Load(service.url):
        machine.sh(f"dpkg --install {PACKAGE} && stoker reload --exec --state-dir /var/lib/stoker")
    assert machine.sh(f"readlink /proc/{pid}/exe").stdout == "/usr/bin/stoker\n"  # the old one has " (deleted)"
    assert (service.show("MainPID"), service.show("ActiveState")) == (pid, "active")


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
def test_a_dead_or_hung_supervisor_is_replaced(machine, service, signal):
    pid, snapshots, answers = service.show("MainPID"), service.snapshots(), service.answers()
    machine.sh(f"kill -{signal} {pid}")
    assert service.answers() == answers
    assert service.show("MainPID") != pid
    service.assert_restored_from(snapshots)


def test_a_reboot_comes_back_from_the_snapshots(machine, service):
    snapshots, answers = service.snapshots(), service.answers()
    machine.reboot()
    wait_for(lambda: service.show("ActiveState") == "active", "the service")
    service.assert_restored_from(snapshots)
    assert service.answers() == answers
