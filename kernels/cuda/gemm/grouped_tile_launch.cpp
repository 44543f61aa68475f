#include <array>
#include <string>

#include "base/units.h"
#include "kernels/cuda/gemm/grouped_kernels.h"
#include "kernels/cuda/support/runtime.h"

asm(".pushsection .rodata\n"
    ".balign 64\n"
    "stoker_grouped_tile_cubin: .incbin \"" STOKER_TILE_CUBIN
    "\"\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const std::byte stoker_grouped_tile_cubin[];

namespace stoker::cuda::grouped {
namespace {

constexpr int kTileColumns = 64;

// The library stays loaded for as long as the process lives, as the kernels that are linked in do.
cudaKernel_t find_tile_kernel(int rows) {
  static const auto library = [] {
    cudaLibrary_t loaded = nullptr;
    check(cudaLibraryLoadData(&loaded, stoker_grouped_tile_cubin, nullptr, nullptr, 0, nullptr, nullptr, 0),
          "load the kernels in CUDA Tile C++");
    return loaded;
  }();
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryGetKernel(&kernel, library, ("grouped_" + std::to_string(rows)).c_str()), "find a Tile kernel");
  return kernel;
}

// A plain launch, since the kernel cannot wait for the one ahead. The driver takes its threads from the code.
template <int kRows>
void launch_tile_kernel(const Projection& projection, cudaStream_t stream) {
  static auto* const kernel = find_tile_kernel(kRows);
  Projection job = projection;
  int choices_per_input = job.input_by_choice ? 1 : job.shape.per_token;
  int gated = job.shape.finish == Finish::kSwiGlu ? 1 : 0;
  const auto addresses = [](auto&... values) { return std::array{static_cast<void*>(&values)...}; };
  auto arguments = addresses(job.input, job.weights, job.output, job.routing.counts, job.routing.members,
                             job.routing.max_rows, choices_per_input, job.shape.columns, job.shape.inner, gated);
  const dim3 grid(divide_up(job.shape.columns, kTileColumns), job.shape.experts);
  check(cudaLaunchKernel(static_cast<const void*>(kernel), grid, dim3(1), arguments.data(), 0, stream),
        "launch a kernel");
}

}  // namespace

std::vector<Kernel> tile_kernels() {
  return {{{32, kTileColumns}, launch_tile_kernel<32>}, {{128, kTileColumns}, launch_tile_kernel<128>}};
}

}  // namespace stoker::cuda::grouped
