#include "kernels/cuda/gemm/large_gemm.h"

#include <algorithm>

#include "base/units.h"
#include "kernels/cuda/gemm/large_job.h"
#include "kernels/cuda/support/launch_config.h"
#include "kernels/cuda/support/runtime.h"
#include "kernels/cuda/support/tensor_map.h"

namespace stoker::cuda {
namespace large {
namespace {

const void* find_kernel(int columns, bool fp8) {
  if constexpr (STOKER_CUTLASS) {
    if (current_gpu().compute_capability == 90) return kernel_for(columns, fp8);
  }
  return nullptr;
}

int clusters_at_once() { return current_gpu().sm_count / kClusterBlocks; }

// As many as give each cluster one tile's part.
int splits_for(const ProjectionShape& shape, int columns) {
  constexpr int kLeastSteps = 4;
  const auto tiles = static_cast<int>(divide_up(shape.rows, kTileRows) * divide_up(shape.columns, columns));
  return std::min({clusters_at_once() / tiles, kLargePartValues / (tiles * kTileRows * columns),
                   shape.row_bytes() / (kLeastSteps * kStepBytes), Parts::kMost});
}

Job make_job(const Projection& projection, LargeVariant variant) {
  const int columns = variant.columns;
  const ProjectionShape& shape = projection.shape;
  const bool gated = shape.finish == Finish::kSwiGlu;
  const int64_t bytes = shape.row_bytes();
  Job job{projection};
  job.steps = static_cast<int>(divide_up(bytes, kStepBytes));
  job.splits = variant.splits;
  job.row_tiles = static_cast<int>(divide_up(shape.rows, kTileRows));
  job.column_tiles = static_cast<int>(divide_up(shape.columns, columns));
  job.output_columns = gated ? columns / 2 : columns;
  job.half_distance = (gated ? shape.columns : columns) / 2;
  job.weight_map = map_tensor("the weights", projection.weight_values(), 1,
                              {{bytes, 1, kStepBytes}, {shape.columns, bytes, columns / 2}}, L2Fetch::k256Bytes);
  job.input_map = map_tensor("a projection's input", projection.input_values(), 1,
                             {{bytes, 1, kStepBytes}, {shape.rows, bytes, kBlockRows}}, L2Fetch::k256Bytes);
  return job;
}

}  // namespace
}  // namespace large

std::vector<LargeVariant> large_variants(const ProjectionShape& shape) {
  using namespace large;
  std::vector<LargeVariant> variants;
  const int unit = shape.finish == Finish::kSwiGlu ? 16 : 8;
  if (shape.rows <= kBlockRows || shape.finish == Finish::kStoreFloat || shape.columns % unit != 0) return variants;
  for (const int columns : kTileColumns) {
    if (find_kernel(columns, shape.fp8) == nullptr) continue;
    variants.push_back({columns});
    const int splits = splits_for(shape, columns);
    if (splits > 1 && shape.finish != Finish::kSwiGlu) variants.push_back({columns, splits});
  }
  return variants;
}

void large_gemm(const Projection& projection, LargeVariant variant, cudaStream_t stream) {
  using namespace large;
  Job job = make_job(projection, variant);
  const int clusters = std::min(job.tiles() * job.splits, clusters_at_once());
  const void* kernel = find_kernel(variant.columns, job.shape.fp8);
  const LaunchConfig config(kernel,
                            {.grid = dim3(kClusterBlocks * clusters),
                             .block = dim3(kThreads),
                             .shared_bytes = current_gpu().max_shared_bytes,
                             .cluster = kClusterBlocks},
                            stream);
  void* argument = &job;
  check(cudaLaunchKernelExC(config.get(), kernel, &argument), "launch a kernel");
}

}  // namespace stoker::cuda
