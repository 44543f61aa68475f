"""ranks_in_turns.py EXAMPLE ARGUMENT...: runs the tensor-parallel example with both NCCL ranks on one GPU.

The kernels of an all-reduce wait for each other, which on one GPU never ends after a restore. So each all-reduce
becomes a reduce and a broadcast. A sender's kernel ends by itself, and the receiver's stream waits for a flag before it
starts its own. All of that can be captured in the example's graph.
"""

import ctypes
import functools
import mmap
import os
import runpy
import sys

import torch
import torch.distributed as dist

FLAGS = mmap.mmap(-1, mmap.PAGESIZE)  # a word for each rank, which the ranks inherit
DEVICE_MAP, EQUAL = 2, 1


def call(name, *arguments):
    assert (status := getattr(ctypes.CDLL("libcuda.so.1"), f"{name}_v2")(*arguments)) == 0, f"{name} gave {status}"


@functools.cache
def connect():
    """Returns the flags' address on the GPU. NCCL connects the ranks in its first calls, which cannot take turns."""
    values = torch.zeros(1 << 14, device="cuda")
    dist.reduce(values, 0)
    dist.broadcast(values, 0)
    torch.cuda.synchronize()
    host, device = ctypes.byref(ctypes.c_char.from_buffer(FLAGS)), ctypes.c_uint64()
    call("cuMemHostRegister", host, ctypes.c_size_t(len(FLAGS)), DEVICE_MAP)
    call("cuMemHostGetDevicePointer", ctypes.byref(device), host, 0)
    return device.value


def all_reduce(values):
    rank, stream = dist.get_rank(), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    own, other = (ctypes.c_uint64(connect() + 4 * each) for each in (rank, 1 - rank))
    for collective, sender in ((dist.reduce, 1), (dist.broadcast, 0)):
        if rank != sender:
            call("cuStreamWaitValue32", stream, own, 1, EQUAL)
            call("cuStreamWriteValue32", stream, own, 0, 0)
        collective(values, 0)
        if rank == sender:
            call("cuStreamWriteValue32", stream, other, 1, 0)


if __name__ == "__main__":
    # Stoker takes no checkpoint of ranks that start with the first of these. With the second, a sender never waits.
    os.environ |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_PROTO": "LL"}
    dist.all_reduce = all_reduce
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
