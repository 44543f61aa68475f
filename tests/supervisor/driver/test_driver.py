import os
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support.driver import DriverError, DriverShell, FakeHost, fake_cuda_environment
from support.paths import HAS_GPU
from support.puppet import Puppet

RUNNING, LOCKED, CHECKPOINTED = range(3)
UUID = "GPU-face0203-0405-0607-0809-0a0b0c0d0e00"


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Host:
    def __init__(self, env, faults, stack):
        self.env = env | {"FAKE_CUDA_FAULTS": str(faults)}
        self._faults = faults
        self._stack = stack

    def driver(self, **env):
        return self._stack.enter_context(DriverShell(self.env | env))

    def process(self, code="use_gpu()"):
        puppet = Puppet(self.env)
        self._stack.callback(puppet.kill)
        puppet.run(code)
        return puppet

    def states(self, *processes):
        observer = self.process("state = ctypes.c_int()")
        ask = "cuda('cuCheckpointProcessGetState', {}, ctypes.byref(state)); state.value"
        return [observer.run(ask.format(process.pid)) for process in processes]

    def inject(self, call, fault):
        (self._faults / call).write_text(fault)

    def heal(self, call):
        (self._faults / call).unlink()

    def caught_in(self, call):
        reached = self._faults / f"{call}.reached"
        wait_until(lambda: reached.exists() and reached.read_text())
        return psutil.Process(int(reached.read_text()))


@pytest.fixture
def host(request, tmp_path):
    with ExitStack() as stack:
        yield Host({} if getattr(request, "param", "") == "real" else fake_cuda_environment(), tmp_path, stack)


on_both_drivers = pytest.mark.parametrize("host", ["fake", pytest.param("real", marks=pytest.mark.gpu)], indirect=True)


def test_gpus_are_described(host):
    driver = host.driver(FAKE_CUDA_GPUS="2")
    assert driver.call("gpus").split("|") == [
        "",
        "",
        f"0,{UUID},Fake GPU,{2**30},580.0.fake",
        f"1,{UUID[:-1]}1,Fake GPU,{2**30},580.0.fake",
    ]
    assert driver.call("free", UUID) == str(3 * 2**28)
    with pytest.raises(DriverError, match="cannot find the GPU GPU-other"):
        driver.call("free", "GPU-other")
    assert "libcuda" not in Path(f"/proc/{driver.process.pid}/maps").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("host", ["real"], indirect=True)
def test_real_gpus_are_as_nvidia_smi_has_them_and_helpers_hold_no_context(host):
    def query(option):
        return subprocess.check_output(["nvidia-smi", option, "--format=csv,noheader,nounits"], text=True).splitlines()

    driver = host.driver()
    _, why_no_checkpoint, first, *_ = driver.call("gpus").split("|")
    _, uuid, name, total_bytes, version = first.split(",")
    assert why_no_checkpoint == ""
    assert f"{uuid}, {name}, {version}" in query("--query-gpu=uuid,name,driver_version")
    assert 0 < int(driver.call("free", uuid)) <= int(total_bytes)
    assert not {str(helper.pid) for helper in driver.helpers()} & set(query("--query-compute-apps=pid"))


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"FAKE_CUDA_GPUS": "0"}, "cuInit failed: no CUDA-capable device is detected (CUDA error 100)"),
        pytest.param(
            {"LD_LIBRARY_PATH": ""},
            "no NVIDIA driver was found: libcuda.so.1",
            marks=pytest.mark.skipif(HAS_GPU, reason="this host has a driver"),
        ),
    ],
)
def test_a_host_without_gpus_says_why_and_keeps_no_helper(host, env, reason):
    driver = host.driver(**env)
    why_no_gpus, why_no_checkpoint = driver.call("gpus").split("|")
    assert why_no_gpus.startswith(reason) and why_no_checkpoint == why_no_gpus
    assert driver.on("find", driver.process) == driver.on("checkpoint") == driver.on("restore") == ""
    wait_until(lambda: not driver.helpers())


def test_an_old_driver_has_gpus_and_no_checkpoints(host):
    driver = host.driver(**fake_cuda_environment("before_570"))
    why_no_gpus, why_no_checkpoint, _ = driver.call("gpus").split("|")
    assert why_no_gpus == "" and "driver 570 or later" in why_no_checkpoint
    with pytest.raises(DriverError, match="driver 570 or later"):
        driver.on("checkpoint", host.process())


def test_gpus_are_found_without_nvml(host):
    host.inject("nvmlInit_v2", "fail 9")
    assert host.driver().call("gpus").endswith("for CUDA 13.0")


@on_both_drivers
def test_cuda_processes_are_found_checkpointed_and_restored(host):
    driver = host.driver()
    first, plain, second = host.process(), host.process("pass"), host.process()
    assert driver.on("find", first, plain, second).split() == [str(first.pid), str(second.pid)]
    driver.on("checkpoint", first, second)
    assert host.states(first, second) == [CHECKPOINTED, CHECKPOINTED]
    assert driver.on("find", first).split() == [str(first.pid)]
    driver.on("restore", first, second)
    first.run("cuda('cuCtxSynchronize')")
    assert host.states(first, second) == [RUNNING, RUNNING]
    with pytest.raises(DriverError, match=f"the driver cannot restore process {first.pid}"):
        driver.on("restore", first)


def test_all_are_locked_before_any_is_checkpointed(host):
    driver, processes = host.driver(), [host.process(), host.process()]
    host.inject("cuCheckpointProcessCheckpoint", "hang")
    call = driver.begin("checkpoint", 60_000, *(process.pid for process in processes))
    host.caught_in("cuCheckpointProcessCheckpoint")
    assert host.states(*processes) == [LOCKED, LOCKED]
    host.heal("cuCheckpointProcessCheckpoint")
    driver.finish(call)


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ("cuCheckpointProcessLock", 600, "cannot lock process {}: its work on the GPU did not finish in time"),
        ("cuCheckpointProcessCheckpoint", 2, "the driver cannot checkpoint process {}: a fake error .CUDA error 2."),
    ],
)
def test_a_refused_checkpoint_leaves_all_running(host, call, code, message):
    driver, processes = host.driver(), [host.process() for _ in range(3)]
    host.inject(call, f"fail {code} {processes[1].pid}")
    with pytest.raises(DriverError, match=f"^{message.format(processes[1].pid)}$"):
        driver.on("checkpoint", *processes)
    assert host.states(*processes) == [RUNNING] * 3


def test_a_failed_undo_is_reported_with_its_cause(host):
    host.inject("cuCheckpointProcessCheckpoint", "fail 2")
    host.inject("cuCheckpointProcessUnlock", "fail 999")
    with pytest.raises(DriverError, match=r"cannot checkpoint .*; then the driver cannot unlock"):
        host.driver().on("checkpoint", host.process())


def test_a_hung_call_delays_no_other_and_cancelling_it_kills_its_helper(host):
    driver, stuck, sound = host.driver(), host.process(), host.process()
    driver.call("gpus")
    host.inject("cuCheckpointProcessLock", f"hang {stuck.pid}")
    call = driver.begin("checkpoint", 600_000, stuck.pid)
    helper = host.caught_in("cuCheckpointProcessLock")
    driver.on("checkpoint", sound)
    driver.on("restore", sound)
    assert not has_ended(helper)
    driver.cancel(call)
    wait_until(lambda: not helper.is_running())


def test_a_hung_call_is_killed_at_its_deadline(host):
    driver, stuck = host.driver(), host.process()
    driver.call("gpus")
    helpers = driver.helpers()
    host.inject("cuCheckpointProcessLock", "hang")
    with pytest.raises(DriverError, match="did not answer within 200 ms"):
        driver.on("checkpoint", stuck, timeout_ms=200)
    wait_until(lambda: sum(helper.is_running() for helper in helpers) == len(helpers) - 1)
    assert driver.call("free", UUID)


def test_a_call_that_kills_its_helper_is_not_repeated(host):
    driver, process = host.driver(), host.process()
    host.inject("cuCheckpointProcessCheckpoint", "crash")
    with pytest.raises(DriverError, match="died during the call"):
        driver.on("checkpoint", process)
    assert driver.call("free", UUID)


def test_dead_idle_helpers_are_replaced(host):
    driver = host.driver()
    driver.call("gpus")
    helpers = driver.helpers()
    for helper in helpers:
        helper.kill()
    wait_until(lambda: all(map(has_ended, helpers)))
    assert driver.call("free", UUID)
    wait_until(lambda: not any(helper.is_running() for helper in helpers))


def test_helpers_that_cannot_start_are_given_up(host):
    host.inject("cuInit", "crash")
    assert host.driver().call("gpus").startswith("the driver helper dies as it starts")


def test_calls_one_after_another_start_no_helper(host):
    driver = host.driver()
    driver.call("gpus")
    helpers = driver.helpers()
    for _ in range(5):
        driver.call("free", UUID)
    assert len(helpers) == 2 and driver.helpers() == helpers


def test_helpers_die_with_a_killed_supervisor_even_inside_a_call(host):
    driver, stuck = host.driver(), host.process()
    driver.call("gpus")
    host.inject("cuCheckpointProcessLock", "hang")
    driver.begin("checkpoint", 600_000, stuck.pid)
    host.caught_in("cuCheckpointProcessLock")
    helpers = driver.helpers()
    driver.process.kill()
    wait_until(lambda: all(map(has_ended, helpers)))


def test_the_fake_counts_memory_while_another_process_is_in_cuinit(tmp_path):
    host = FakeHost(tmp_path / "faults")
    with DriverShell(host.env) as driver:
        free = driver.call("free", host.uuid(0))
        links = [str(link.readlink()) for link in Path(f"/proc/{driver.helpers()[0].pid}/fd").iterdir()]
        name = next(link for link in links if "fake-cuda-process" in link).split()[0].removeprefix("/memfd:")
        with open(os.memfd_create(name)):
            assert driver.call("free", host.uuid(0)) == free
