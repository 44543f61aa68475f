#include "tests/kernels/cuda/ampere_kernel.h"

#include "kernels/cuda/support/launch.cuh"

namespace stoker::testing {
namespace {

__global__ void increment_kernel(int* counter) {
  cuda::wait_for_earlier_kernels();
  ++*counter;
}

}  // namespace

const void* ampere_kernel() { return reinterpret_cast<const void*>(increment_kernel); }

}  // namespace stoker::testing
