#include <array>

#include "base/units.h"
#include "kernels/cuda/gemm/grouped_kernels.h"
#include "kernels/cuda/gemm/grouped_tile.h"
#include "kernels/cuda/support/runtime.h"

asm(".pushsection .rodata\n"
    ".balign 64\n"
    "stoker_grouped_tile_cubin: .incbin \"" STOKER_TILE_CUBIN
    "\"\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const std::byte stoker_grouped_tile_cubin[];

namespace stoker::cuda::grouped {
namespace {

// The library stays loaded for as long as the process lives, as the kernels that are linked in do.
cudaKernel_t load_tile_kernel() {
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, stoker_grouped_tile_cubin, nullptr, nullptr, 0, nullptr, nullptr, 0),
        "load the kernel in CUDA Tile C++");
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryGetKernel(&kernel, library, "grouped_tile"), "find the kernel in CUDA Tile C++");
  return kernel;
}

// A plain launch, since the kernel cannot wait for the one ahead. The driver takes its threads from the code.
void launch_tile_kernel(const Projection& projection, cudaStream_t stream) {
  static auto* const kernel = load_tile_kernel();
  Projection job = projection;
  int choices_per_input = job.input_by_choice ? 1 : job.shape.per_token;
  int gated = job.shape.finish == Finish::kSwiGlu ? 1 : 0;
  int matrices = job.shape.experts * (1 + gated);
  int width = job.shape.columns / (1 + gated);
  const auto addresses = [](auto&... values) { return std::array{static_cast<void*>(&values)...}; };
  auto arguments = addresses(job.input, job.weights, job.output, job.routing.counts, job.routing.members,
                             job.routing.max_rows, choices_per_input, matrices, width, job.shape.inner, gated);
  const dim3 grid(divide_up(job.shape.columns, kTileColumns), job.shape.experts);
  check(cudaLaunchKernel(static_cast<const void*>(kernel), grid, dim3(1), arguments.data(), 0, stream),
        "launch a kernel");
}

}  // namespace

Kernel tile_kernel() { return {{kTileRows, kTileColumns}, launch_tile_kernel}; }

}  // namespace stoker::cuda::grouped
