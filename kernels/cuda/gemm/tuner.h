#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>

#include "kernels/cuda/gemm/projector.h"
#include "kernels/cuda/gemm/tuning.h"
#include "kernels/cuda/support/runtime.h"
#include "kernels/cuda/support/timing.h"

namespace stoker::cuda {

// For a grouped shape, enqueues a routing of its rows by random logits, so that it can run outside a step.
void route_at_random(const Projection& projection, cudaStream_t stream);

// That of the current GPU and this build.
TuningKey current_tuning_key();

// Finds the fastest method by timing. It holds about 100 MiB of GPU memory, so keep it only while tuning.
// The projector and the stream outlive it.
class Tuner {
 public:
  Tuner(const Projector& projector, cudaStream_t stream);

  // `samples` have one shape and different weights, and are timed back to back, as a model's layers would run. Their
  // inputs and outputs are overwritten. Throws an Error if no candidate gives the right output.
  Method fastest(std::span<const Projection> samples, std::span<const Method> candidates);

  // The time of one sample, as fastest() would take it. Nothing if the method cannot be launched or its output is
  // wrong. Throws an Error if it has left the GPU unusable.
  std::optional<double> time_if_right_us(std::span<const Projection> samples, const Method& method);

 private:
  struct Trial {
    Method method;
    Graph graph;
    Timing timing;
  };

  std::span<const Projection> prepare(std::span<const Projection> samples);
  std::optional<Trial> try_out(std::span<const Projection> chain, const Method& method, int runs);
  void evict();
  bool is_right(const Projection& sample, const Method& method);

  const Projector& projector_;
  cudaStream_t stream_;
  DeviceBuffer<std::byte> cache_filler_;
  DeviceBuffer<bool> wrong_{1};
  std::optional<double> eviction_us_;
  std::string last_refusal_;
};

}  // namespace stoker::cuda
