"""Regions and the worker library, between real processes: on memfds, on the fake driver and on a GPU."""

import dataclasses
import mmap
import os
import struct
from pathlib import Path

import pytest
from support.driver import DriverError, DriverShell, fake_cuda_environment
from support.puppet import Puppet, PuppetDiedError, PuppetError
from support.stand_in import DETACH, PYTHON_PATH, StandIn

ODD_SIZE = 3_000_001  # a multiple of no page size
FUTEX_OWNER_DIED = 0x40000000
REAL_GPU = pytest.param("gpu", marks=pytest.mark.gpu)

on_all_devices = pytest.mark.parametrize("supervisor", ["cpu", "fake", REAL_GPU], indirect=True)
on_gpus = pytest.mark.parametrize("supervisor", ["fake", REAL_GPU], indirect=True)


@pytest.fixture
def supervisor(request):
    kind = getattr(request, "param", "cpu")
    env = fake_cuda_environment() if kind == "fake" else {}
    with StandIn(env) as stand_in:
        stand_in.device = "cpu" if kind == "cpu" else "cuda:0"
        yield stand_in


def opening(supervisor, name, nbytes=ODD_SIZE, writable=False):
    return f"{name} = stoker.Region({name!r}, {nbytes}, device={supervisor.device!r}, writable={writable})\n"


def creator(supervisor):
    worker = supervisor.worker()
    for name, writable in [("weights", False), ("kv", True)]:
        assert worker.run(opening(supervisor, name, writable=writable) + f"{name}.must_fill")
        worker.run(f"write({name}, '{name}!'); {name}.commit()")
        supervisor.committed(name)
    return worker


def warm(worker):
    worker.run("stoker.warm()")
    return worker.link.expect("Warm")[1][0]


def lock_word(lifeline):
    return struct.unpack("=I", os.pread(lifeline, 4, 0))[0]


def last_word(worker):
    payload, _ = worker.link.expect("Fault")
    assert worker.process.wait() == 1
    return payload[5:].decode()


@on_all_devices
def test_regions_are_shared_and_outlive_their_creator(supervisor):
    second = supervisor.worker()
    second.begin(opening(supervisor, "weights", nbytes=None) + "read(weights, 8)")
    first = creator(supervisor)
    assert second.finish() == "weights!"

    second.run(opening(supervisor, "kv", nbytes=1, writable=True))
    assert second.run("kv.must_fill, kv.nbytes") == [False, ODD_SIZE]
    second.run("write(kv, 'reply')")
    assert first.run("read(kv, 5)") == "reply"

    first.kill()
    second.kill()
    assert supervisor.worker().run(opening(supervisor, "kv") + "read(kv, 5)") == "reply"


@on_all_devices
def test_a_write_to_a_read_only_region_fails_for_its_creator_and_harms_no_other(supervisor):
    writer, reader = creator(supervisor), supervisor.worker()
    reader.run(opening(supervisor, "weights"))
    with pytest.raises((PuppetDiedError, PuppetError)):
        writer.run("write(weights, 'spoiled!')")
    assert reader.run("read(weights, 8)") == "weights!"


def test_a_committed_memfd_cannot_be_changed_through_its_descriptor(supervisor):
    creator(supervisor)
    with pytest.raises(PermissionError):
        mmap.mmap(supervisor.regions["weights"].fd, ODD_SIZE)
    with pytest.raises(PermissionError):
        os.ftruncate(supervisor.regions["kv"].fd, 0)


@on_gpus
def test_regions_come_back_at_their_addresses_after_a_checkpoint(supervisor):
    worker, other = creator(supervisor), supervisor.worker()
    other.run(opening(supervisor, "kv", writable=True))
    addresses = worker.run("weights.address, kv.address")
    warm(worker)
    with DriverShell(supervisor.env) as driver:
        for text in ["first", "again"]:
            worker.link.detach()
            driver.on("checkpoint", worker)
            other.run(f"write(kv, {text!r})")
            driver.on("restore", worker)
            worker.link.attach()
            assert worker.run("read(weights, 8), read(kv, 5)") == ["weights!", text]
    assert worker.run("weights.address, kv.address") == addresses


@pytest.mark.parametrize("supervisor", ["fake"], indirect=True)
def test_without_a_detach_the_restore_fails(supervisor):
    worker = creator(supervisor)
    with DriverShell(supervisor.env) as driver:
        driver.on("checkpoint", worker)
        with pytest.raises(DriverError, match="CUDA error 801"):
            driver.on("restore", worker)


@on_all_devices
def test_a_detached_worker_holds_no_region_and_no_lifeline(supervisor):
    worker = creator(supervisor)
    old_lifeline = warm(worker)
    assert lock_word(old_lifeline) != 0
    descriptors = []
    for _ in range(2):
        worker.link.detach()
        files = sorted(os.readlink(fd) for fd in Path(f"/proc/{worker.pid}/fd").iterdir())
        held = Path(f"/proc/{worker.pid}/maps").read_text() + "".join(files)
        assert "memfd:stoker" not in held and "fake-cuda-memory" not in held
        assert lock_word(old_lifeline) == 0
        descriptors.append(files)
        lifeline = worker.link.attach()
    assert descriptors[0] == descriptors[1]
    worker.kill()
    assert lock_word(lifeline) == FUTEX_OWNER_DIED


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ("", "this process still holds it as descriptor"),
        ("ctypes.CDLL(None).mmap(None, 4096, 1, 1, fd, ctypes.c_long(0)); os.close(fd)", "has another mapping of it"),
    ],
)
def test_a_worker_that_still_holds_a_region_does_not_say_detached(supervisor, keep, message):
    worker = creator(supervisor)
    worker.run(f"fd = os.open('/proc/{os.getpid()}/fd/{supervisor.regions['kv'].fd}', os.O_RDONLY)\n{keep}")
    warm(worker)
    worker.link.send(DETACH)
    assert message in last_word(worker)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weights", {"nbytes": 7}, f"it had {ODD_SIZE} bytes and now has 7"),
        ("kv", {"nbytes": ODD_SIZE + 1}, f"addresses were reserved for {ODD_SIZE}"),
        ("kv", {"nbytes": 7}, f"it should have 7 bytes and has {ODD_SIZE}"),
        ("kv", {"fd": None}, "its descriptor is missing"),
        ("kv", {"name": "other"}, 'the supervisor no longer has the region "kv"'),
    ],
)
def test_a_wrong_region_is_not_attached(supervisor, name, change, message):
    worker = creator(supervisor)
    warm(worker)
    worker.link.detach()
    handles = supervisor.regions | {name: dataclasses.replace(supervisor.regions[name], **change)}
    worker.link.send_attach(list(handles.values()))
    assert message in last_word(worker)


@on_all_devices
def test_too_little_memory_is_one_line_with_the_numbers(supervisor):
    with pytest.raises(PuppetError, match=r'^Error: cannot create the region "kv" .*: out of memory: it needs 4.*iB'):
        supervisor.worker().run(opening(supervisor, "kv", nbytes=2**42))


@pytest.mark.parametrize("supervisor", ["fake"], indirect=True)
def test_bad_calls_are_named_and_leave_the_worker_usable(supervisor):
    creator(supervisor)
    worker = supervisor.worker()
    worker.run("new = stoker.Region('new', 1)")
    for code, message in [
        ("stoker.Region('', 1)", "a name has 1 to 200 bytes"),
        ("stoker.Region('a\\nb', 1)", "no control characters"),
        ("stoker.Region('a\\0b', 1)", "NUL character"),
        ("stoker.Region('a', 0)", "with a size of 0"),
        ("stoker.Region('a', -1)", "cannot have -1 bytes"),
        ("stoker.Region('a', 2**63)", "more than the limit"),
        ("stoker.Region('a', 1, device='cuda:-1')", 'the device "cuda:-1" is neither'),
        ("stoker.Region('a', 1, device='cuda:1')", "this process sees 1 GPU$"),
        ("stoker.Region('weights')", "on cpu: it is on cuda:0"),
        ("stoker.Region('weights', device='cuda:0', writable=True)", "its creator made it read-only"),
        ("stoker.Region('new', 1)", "already open"),
        ("stoker.warm()", 'the region "new" is not committed'),
        ("new.commit(); new.commit()", "committed already"),
        ("stoker.warm(); stoker.warm()", "already said that it is warm"),
        ("stoker.Region('late', 1)", "opened before the worker is warm"),
    ]:
        with pytest.raises(PuppetError, match=f"^BadInputError: .*{message}"):
            worker.run(code)


def test_a_snapshot_waits_for_users_and_users_wait_for_its_callbacks(supervisor):
    worker = creator(supervisor)
    worker.run("""
import threading, time
heard = []
stoker.before_snapshot(lambda: heard.append("before " + read(kv, 3)))
stoker.before_snapshot(lambda: heard.append("registered later"))
stoker.after_restore(lambda: heard.append("after " + read(kv, 3)))
use = stoker.using_regions()
use.__enter__()""")
    warm(worker)
    worker.link.send(DETACH)
    worker.run("while stoker._snapshots._gate._closed_by is None: time.sleep(0.001)")
    assert worker.run("with stoker.using_regions(): nested = read(kv, 3)\nnested, heard") == ["kv!", []]
    worker.run("use.__exit__(None, None, None)")
    worker.link.expect("Detached")
    worker.begin("with stoker.using_regions(): heard.append('use')\nheard")
    worker.link.attach()
    assert worker.finish() == ["registered later", "before kv!", "after kv!", "use"]


def test_a_callback_that_raises_ends_the_worker_with_its_message(supervisor):
    worker = supervisor.worker()
    worker.run("stoker.before_snapshot(lambda: 1 / 0)")
    warm(worker)
    worker.link.send(DETACH)
    assert last_word(worker) == "ZeroDivisionError during a snapshot: division by zero"


@pytest.mark.parametrize("detached", [False, True])
def test_a_worker_exits_when_the_supervisor_goes(supervisor, detached):
    worker = creator(supervisor)
    warm(worker)
    if detached:
        worker.link.detach()
    worker.link.hang_up()
    assert worker.process.wait() == 1


def test_a_fault_carries_its_kind(supervisor):
    worker = supervisor.worker()
    worker.run("stoker.report_fault('no such model', stoker.Fault.BAD_INPUT)")
    assert worker.link.expect("Fault")[0] == b"\1\x0d\0\0\0no such model"


def test_children_do_not_speak_for_the_worker(supervisor):
    worker = supervisor.worker()
    assert worker.run("stoker.supervised()")
    child = "[sys.executable, '-c', 'import stoker; print(stoker.supervised())']"
    assert worker.run(f"subprocess.check_output({child}, env=os.environ, close_fds=False, text=True)") == "False\n"
    assert worker.run("""
if os.fork() == 0:
    try:
        stoker.warm()
    except stoker.BadInputError:
        os._exit(7)
    os._exit(0)
os.waitstatus_to_exitcode(os.wait()[1])""") == 7  # fmt: skip


def test_outside_stoker_regions_are_private():
    program = Puppet({"PYTHONPATH": str(PYTHON_PATH)})
    program.run("import stoker; kv = stoker.Region('kv', 10, writable=True); write(kv, 'mine'); kv.commit()")
    with pytest.raises(PuppetError, match="outside Stoker no other process can create it"):
        program.run("stoker.Region('theirs')")
    assert program.run("stoker.warm(); stoker.supervised(), read(kv, 4)") == [False, "mine"]
    program.kill()


@pytest.mark.parametrize("value", ["", "three", "1", "99"])
def test_a_variable_that_names_no_socket_is_refused(value):
    program = Puppet({"PYTHONPATH": str(PYTHON_PATH), "STOKER_FD": value})
    with pytest.raises(PuppetError, match=f'STOKER_FD is "{value}", which is not an open Unix socket'):
        program.run("import stoker; stoker.warm()")
    program.kill()
