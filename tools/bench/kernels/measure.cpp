#include "tools/bench/kernels/measure.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/error.h"

namespace stoker::bench {
namespace {

// Larger inputs repeat the pool. Its size is prime, so that no two rows or pages are alike.
constexpr size_t kPoolValues = 2'000'003;
constexpr double kTolerance = 0.008;
constexpr int kMinCopies = 4;

const std::vector<Bf16>& pool() {
  static const std::vector<Bf16> values = [] {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs are to be repeatable
    std::normal_distribution<float> normal;
    std::vector<Bf16> drawn(kPoolValues);
    for (Bf16& value : drawn) value = to_bf16(normal(random));
    return drawn;
  }();
  return values;
}

}  // namespace

cuda::DeviceBuffer<Bf16> random_values(size_t count, int seed) {
  std::vector<Bf16> start = pool();
  std::ranges::rotate(start, start.begin() + std::mt19937(seed)() % kPoolValues);
  cuda::DeviceBuffer<Bf16> values(count);
  cuda::copy_and_wait(values.data(), start.data(), std::min(count, kPoolValues) * sizeof(Bf16));
  for (size_t filled = kPoolValues; filled < count; filled *= 2) {
    cuda::copy_and_wait(values.data() + filled, values.data(), std::min(filled, count - filled) * sizeof(Bf16));
  }
  return values;
}

cuda::DeviceBuffer<Bf16> poisoned_values(size_t count) {
  cuda::DeviceBuffer<Bf16> values(count);
  cuda::check(cudaMemset(values.data(), 0xff, values.bytes()), "fill GPU memory");
  cuda::check(cudaDeviceSynchronize(), "fill GPU memory");
  return values;
}

int copies_to_defeat_l2(double bytes) {
  return std::max<int>(std::ceil(4.0 * cuda::current_gpu().l2_bytes / bytes), kMinCopies);
}

double checked_error(const Result& result, std::span<const float> actual, std::span<const float> expected) {
  double difference = 0;
  double magnitude = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    difference += std::pow(actual[i] - expected[i], 2);
    magnitude += std::pow(expected[i], 2);
  }
  const double error = std::sqrt(difference / magnitude);
  if (std::isnan(error) || error > kTolerance) {
    fail("cannot time {} ({}): its output differs from the reference by {:.2g}", result.kind, result.name, error);
  }
  return error;
}

cuda::Timing time_in_turn(cudaStream_t stream, int copies, const std::function<void(int copy)>& enqueue) {
  const cuda::Graph graph(stream, [&] {
    for (int copy = 0; copy < copies; ++copy) enqueue(copy);
  });
  const cuda::Timing all = cuda::time_on_gpu(stream, kRuns, [&] { graph.launch(stream); });
  return {.median_us = all.median_us / copies, .min_us = all.min_us / copies, .max_us = all.max_us / copies};
}

}  // namespace stoker::bench
