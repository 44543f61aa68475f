#include "kernels/cuda/gemm/medium_gemm.h"

#include <algorithm>
#include <bit>

#include "base/units.h"
#include "kernels/cuda/gemm/medium_job.h"
#include "kernels/cuda/support/launch_config.h"
#include "kernels/cuda/support/runtime.h"
#include "kernels/cuda/support/tensor_map.h"

namespace stoker::cuda {
namespace medium {
namespace {

constexpr int kMaxSplits = 8;
// The input arrives behind these, so with more of them the first product would start late.
constexpr int kEarlyBytes = 96 * 1024;

const void* find_kernel(int units, bool fp8) {
  if constexpr (STOKER_CUTLASS) {
    if (current_gpu().compute_capability == 90) return kernel_for(units, fp8);
  }
  return nullptr;
}

// All of an SM's shared memory, so that none gets two blocks.
LaunchShape clusters_of(int splits, int clusters) {
  return {.grid = dim3(splits * clusters),
          .block = dim3(kThreads),
          .shared_bytes = current_gpu().max_shared_bytes,
          .cluster = static_cast<unsigned>(splits)};
}

// A cluster lies within one GPC, so larger ones leave more SMs over.
int clusters_at_once(int splits, bool fp8) {
  const void* kernel = find_kernel(1, fp8);
  const LaunchConfig config(kernel, clusters_of(splits, 1), nullptr);
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, kernel, config.get()) != cudaSuccess) cudaGetLastError();
  return std::min(clusters, current_gpu().sm_count / splits);
}

Job make_job(const Projection& projection, MediumVariant variant) {
  const ProjectionShape& shape = projection.shape;
  Job job{projection};
  job.pair_distance = kUnitPairs;
  if (shape.finish == Finish::kSwiGlu) job.pair_distance = shape.columns / 2;
  if (shape.finish == Finish::kRope) job.pair_distance = projection.rope.layout.head_dim / 2;
  // SwiGLU has one run, and the others' are powers of two.
  job.run_shift = shape.finish == Finish::kSwiGlu ? 31 : std::countr_zero(static_cast<unsigned>(job.pair_distance));
  job.units = variant.columns / kUnitColumns;
  job.splits = variant.splits;
  job.steps = shape.row_bytes() / kStepBytes;
  const auto input_rows = static_cast<int>(round_up(shape.rows, kWarpRows));
  job.stage_bytes = job.units * kUnitBytes + input_rows * kStepBytes;
  job.stages = std::min(static_cast<int>(current_gpu().max_shared_bytes - kHeaderBytes) / job.stage_bytes, kMaxStages);
  job.early_steps = std::clamp(kEarlyBytes / (job.units * kUnitBytes), 1, job.stages);

  const int64_t bytes = shape.row_bytes();
  job.weight_map = map_tensor("the weights", projection.weight_values(), 1,
                              {{bytes, 1, kStepBytes},
                               {job.pair_distance, bytes, kUnitPairs},
                               {shape.columns / job.pair_distance, job.pair_distance * bytes, 2}},
                              job.splits == 1 ? L2Fetch::k256Bytes : L2Fetch::k128Bytes);
  job.input_map = map_tensor("a projection's input", projection.input_values(), 1,
                             {{bytes, 1, kStepBytes}, {shape.rows, bytes, input_rows}});
  return job;
}

}  // namespace
}  // namespace medium

bool medium_supports(const ProjectionShape& shape, MediumVariant variant) {
  using namespace medium;
  const bool fits = shape.rows <= kMaxRows && shape.columns % kUnitColumns == 0 && shape.row_bytes() % kStepBytes == 0;
  const int units = variant.columns / kUnitColumns;
  return fits && variant.columns % kUnitColumns == 0 && units >= 1 && units <= kMaxUnits && variant.splits >= 1 &&
         variant.splits <= std::min(kMaxSplits, shape.row_bytes() / kStepBytes) &&
         find_kernel(units, shape.fp8) != nullptr && clusters_at_once(variant.splits, shape.fp8) > 0;
}

std::vector<MediumVariant> medium_variants(const ProjectionShape& shape) {
  using namespace medium;
  std::vector<MediumVariant> variants;
  if (shape.rows <= (shape.fp8 ? 16 : 8)) return variants;  // in a whole step the skinny GEMM always wins there
  for (int splits = 1; splits <= kMaxSplits; ++splits) {
    if (!medium_supports(shape, {kUnitColumns, splits})) continue;
    const uint64_t units = divide_up(shape.columns / kUnitColumns, clusters_at_once(splits, shape.fp8));
    const uint64_t rounds = divide_up(units, kMaxUnits);
    if (rounds == 1 || splits == 1)
      variants.push_back({static_cast<int>(divide_up(units, rounds)) * kUnitColumns, splits});
  }
  return variants;
}

void medium_gemm(const Projection& projection, MediumVariant variant, cudaStream_t stream) {
  using namespace medium;
  Job job = make_job(projection, variant);
  const auto clusters = static_cast<int>(divide_up(job.shape.columns, variant.columns));
  const void* kernel = find_kernel(job.units, job.shape.fp8);
  const LaunchConfig config(kernel, clusters_of(job.splits, clusters), stream);
  void* argument = &job;
  check(cudaLaunchKernelExC(config.get(), kernel, &argument), "launch a kernel");
}

}  // namespace stoker::cuda
