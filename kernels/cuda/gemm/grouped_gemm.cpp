#include "kernels/cuda/gemm/grouped_gemm.h"

#include <algorithm>
#include <iterator>

#include "kernels/cuda/gemm/grouped_kernels.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {
namespace {

std::vector<grouped::Kernel> usable_grouped_kernels([[maybe_unused]] const ProjectionShape& shape) {
  std::vector<grouped::Kernel> kernels = grouped::portable_kernels();
  if (current_gpu().compute_capability != 90) return kernels;
  if constexpr (STOKER_CUTLASS) std::ranges::copy(grouped::hopper_kernels(), std::back_inserter(kernels));
  if constexpr (STOKER_TILE) {
    if (!shape.fp8) kernels.push_back(grouped::tile_kernel());
  }
  return kernels;
}

}  // namespace

std::vector<GroupedVariant> grouped_variants(const ProjectionShape& shape) {
  std::vector<GroupedVariant> variants;
  std::ranges::transform(usable_grouped_kernels(shape), std::back_inserter(variants), &grouped::Kernel::variant);
  return variants;
}

void grouped_gemm(const Projection& projection, GroupedVariant variant, cudaStream_t stream) {
  const std::vector<grouped::Kernel> kernels = usable_grouped_kernels(projection.shape);
  std::ranges::find(kernels, variant, &grouped::Kernel::variant)->launch(projection, stream);
}

}  // namespace stoker::cuda
