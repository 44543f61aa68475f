"""Without a GPU, a process leaves the traces that real ones were seen to leave. With one, it does the real thing."""

import socket
from contextlib import ExitStack

import pytest
from support.driver import DriverShell
from support.puppet import Puppet

# As an ordinary PyTorch process has them, with a folder in the place of /.
ORDINARY_TRACES = """
import socket
def map_uvm(address):
    ctypes.CDLL(None).mmap(ctypes.c_void_p(address), 4096, 1, 1, uvm.fileno(), ctypes.c_long(0))
def bind(name):
    bound = socket.socket(socket.AF_UNIX)
    bound.bind(f"\\0{name}-{os.getpid()}")
    return bound
os.makedirs("dev/nvidia-caps")
uvm = open("dev/nvidia-uvm", "w+")
map_uvm(0x204a00000)
held = [bind("cuda-uvmfd-test"), *(open(f"dev/nvidia-caps/nvidia-cap{number}", "w") for number in (1, 2))]
"""

ORDINARY_PYTORCH = """
import torch
x = torch.randn(1, 8, 512, 64, device="cuda", dtype=torch.bfloat16)
torch.ones(2**20).pin_memory().cuda(non_blocking=True)
torch.nn.functional.scaled_dot_product_attention(x, x, x)
torch.nn.functional.conv2d(x, x[:, :, :3, :3] @ x[:, :, :3, :3])
events = [torch.cuda.Stream().record_event() for _ in range(20_000)]
graphs = [torch.cuda.CUDAGraph() for _ in range(20)]
for graph in graphs:
    with torch.cuda.graph(graph):
        x + x
    graph.replay()
torch.cuda.synchronize()
"""


@pytest.fixture
def driver():
    with DriverShell({}) as shell:
        yield shell


@pytest.fixture
def start(tmp_path):
    def start(code, **env):
        process = Puppet(env)
        stack.callback(process.kill)
        process.run(f"os.chdir({str(tmp_path)!r})\n{code}")
        return process

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("held.append(bind('tmp/nccl-socket-0'))", "has a live NCCL communicator"),
        ("map_uvm(0)", "has managed memory"),
        ("held.append(open('dev/nvidia-caps/nvidia-cap12', 'w'))", "runs on a MIG instance"),
    ],
)
def test_the_process_and_the_cause_are_named(driver, start, code, cause):
    bystander, process = start("pass"), start(ORDINARY_TRACES + "ctypes.CDLL(None).prctl(15, b'eng\\nine')")
    assert driver.on("hazards", bystander, process) == ""
    process.run(code)
    assert driver.on("hazards", bystander, process).startswith(f"process {process.pid} (eng\\nine) {cause}")


def test_ranks_may_have_a_communicator_but_no_infiniband(driver, start):
    process = start(ORDINARY_TRACES + "held.append(bind('tmp/nccl-socket-0'))")
    assert driver.on("hazards-of-ranks", process) == ""
    process.run("os.mkdir('dev/infiniband'); held.append(open('dev/infiniband/uverbs0', 'w'))")
    assert "NCCL_IB_DISABLE=1" in driver.on("hazards-of-ranks", process)


def test_nccl_ranks_must_have_a_gpu_each(driver, start):
    process = start(ORDINARY_TRACES, NCCL_MULTI_RANK_GPU_ENABLE="1")
    assert driver.on("hazards-of-ranks", process) == ""
    process.run("held.append(bind('tmp/nccl-socket-0'))")
    assert "cannot be interrupted" in driver.on("hazards-of-ranks", process)


def test_the_environment_matters_only_in_a_process_that_uses_cuda(driver, start):
    process = start("pass", CUDA_VISIBLE_DEVICES="MIG-1234")
    assert driver.on("hazards", process) == ""
    process.run(ORDINARY_TRACES)
    assert "runs on a MIG instance" in driver.on("hazards", process)
    process.kill()
    assert driver.on("hazards", process) == ""


def test_mps_counts_only_while_its_daemon_listens(driver, start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mps")
    process = start(ORDINARY_TRACES, CUDA_MPS_PIPE_DIRECTORY=str(folder))
    with socket.create_server(str(folder / "control"), family=socket.AF_UNIX):
        assert "runs under MPS" in driver.on("hazards", process)
    assert driver.on("hazards", process) == ""


@pytest.mark.gpu
def test_real_pytorch_is_refused_only_while_it_has_managed_memory_or_a_communicator(driver, start):
    process = start(ORDINARY_PYTORCH)
    assert driver.on("hazards", process) == ""

    process.run("handle = ctypes.c_void_p(); cuda('cuMemAllocManaged', ctypes.byref(handle), ctypes.c_size_t(4096), 1)")
    assert "has managed memory" in driver.on("hazards", process)
    process.run("cuda('cuMemFree_v2', handle)")
    assert driver.on("hazards", process) == ""

    assert process.run("nccl = ctypes.CDLL('libnccl.so.2'); nccl.ncclCommInitAll(ctypes.byref(handle), 1, None)") == 0
    assert "has a live NCCL communicator" in driver.on("hazards", process)
    process.run("nccl.ncclCommDestroy(handle)")
    assert driver.on("hazards", process) == ""
