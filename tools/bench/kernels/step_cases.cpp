#include "base/format.h"
#include "tools/bench/decode/workload.h"
#include "tools/bench/kernels/cases.h"
#include "worker/backends/cuda/cuda_device.h"

namespace stoker::bench {

std::vector<Result> measure_step(const std::string& shape) {
  const WorkloadSetup setup{.shape = shape};
  const std::unique_ptr<Device> device = cuda::open_gpu(0);
  Workload workload(*device, setup);
  workload.warm_up("");
  const Architecture& model = workload.architecture();
  const auto weight_bytes = static_cast<double>(workload.weight_bytes(1));
  return {{.kind = "step",
           .name = formatted("{}, context {}", shape, setup.context),
           .shape = {{"vocab", model.vocab},
                     {"hidden", model.hidden},
                     {"intermediate", model.intermediate},
                     {"layers", model.layers},
                     {"heads", model.heads},
                     {"kv_heads", model.kv_heads},
                     {"head_dim", model.head_dim},
                     {"tied", model.tied_embeddings ? 1 : 0},
                     {"context", setup.context}},
           .flops = 2 * weight_bytes / sizeof(Bf16),
           .bytes = weight_bytes,
           .copies = 1,
           .timing = workload.time_decode(1, {})}};
}

}  // namespace stoker::bench
