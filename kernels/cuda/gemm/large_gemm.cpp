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

Job make_job(const Projection& projection, int columns) {
  const ProjectionShape& shape = projection.shape;
  const bool gated = shape.finish == Finish::kSwiGlu;
  const int64_t bytes = shape.row_bytes();
  Job job{projection};
  job.steps = static_cast<int>(divide_up(bytes, kStepBytes));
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
    if (find_kernel(columns, shape.fp8) != nullptr) variants.push_back({columns});
  }
  return variants;
}

void large_gemm(const Projection& projection, LargeVariant variant, cudaStream_t stream) {
  using namespace large;
  Job job = make_job(projection, variant.columns);
  const int clusters = std::min(job.row_tiles * job.column_tiles, current_gpu().sm_count / kClusterBlocks);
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
