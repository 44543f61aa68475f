#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/cuda/support/runtime.h"
#include "kernels/cuda/support/timing.h"
#include "tools/bench/decode/token_gaps.h"
#include "worker/backends/device.h"

namespace stoker::bench {

// The names of the model shapes.
std::vector<std::string> shape_names();

struct WorkloadSetup {
  std::string shape = "llama-3.1-8b";
  bool fp8 = false;
  bool fp8_kv = false;
  int decode_sms = 0;
  int sequences = 1;
  int context = 1024;   // tokens of each sequence
  int long_prompt = 0;  // tokens of the prompts of token_gaps(), if that will be called
};

// The CUDA back end with random weights and a KV cache full of random values.
class Workload {
 public:
  static constexpr int kStepTokens = 2048;
  static constexpr int kMaxSequences = 256;

  Workload(Device& device, const WorkloadSetup& setup);

  const Architecture& architecture() const { return architecture_; }

  std::string warm_up(const std::string& tuning);

  // Times of a step, from one collect() to the next with two steps in flight, as the engine runs them.
  cuda::Timing time_decode(int sequences, const SamplingParams& sampling);
  cuda::Timing time_prefill(int prompt_tokens);

  // Of `streams` sequences under the engine's scheduler, with steps of at most `chunk` tokens.
  TokenGaps token_gaps(int streams, int chunk);

  // What a decode step must read.
  uint64_t weight_bytes(int sequences) const;
  uint64_t kv_bytes(int sequences) const;

 private:
  std::span<const int32_t> pages(int sequence) const;

  WorkloadSetup setup_;
  Architecture architecture_;
  BackendLimits limits_;
  int sequence_pages_;
  std::vector<int32_t> pages_;  // the long prompt's are last
  std::vector<int32_t> tokens_;
  cuda::DeviceBuffer<std::byte> weights_;
  cuda::DeviceBuffer<std::byte> kv_;
  Lanes lanes_;
};

}  // namespace stoker::bench
