#include "kernels/cuda/support/launch.cuh"
#include "tests/kernels/cuda/sm_ids.h"

namespace stoker::testing {
namespace {

__global__ void mark_kernel(int* seen) {
  cuda::wait_for_earlier_kernels();
  unsigned id = 0;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
  if (threadIdx.x == 0) atomicExch(seen + id, 1);
  __nanosleep(20'000);  // so that the blocks spread over every SM that they may use
}

}  // namespace

void mark_sms(int* seen, cudaStream_t stream) {
  cuda::launch(mark_kernel, {.grid = dim3(4096), .block = dim3(512)}, stream, seen);
}

}  // namespace stoker::testing
