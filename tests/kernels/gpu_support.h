#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/common/bf16.h"
#include "kernels/common/sampling.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::testing {

// A fixture whose tests are skipped where there is no GPU. Create CUDA objects in the test's body, not as members.
class GpuTest : public ::testing::Test {
 protected:
  void SetUp() override {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) GTEST_SKIP() << "no GPU";
  }
};

inline constexpr Bf16 kBf16Nan{0x7fff};

// Uniform values with mean 0 and the given standard deviation.
inline std::vector<Bf16> random_bf16(size_t count, uint64_t seed, float deviation = 1) {
  std::vector<Bf16> values(count);
  const uint64_t start = mix_bits(seed + 1);
  const float width = std::sqrt(12.0F) * deviation;
  for (size_t i = 0; i < count; ++i) {
    values[i] = to_bf16((static_cast<float>(mix_bits(start + i) >> 40) * 0x1p-24F - 0.5F) * width);
  }
  return values;
}

inline double to_double(Bf16 value) { return to_float(value); }
inline double to_double(double value) { return value; }

// |actual - expected| / |expected| in the Euclidean norm, for ranges of Bf16, float or double. Infinite if the sizes
// differ or a value is NaN.
template <typename Actual, typename Expected>
double relative_error(const Actual& actual, const Expected& expected) {
  constexpr double kWrong = std::numeric_limits<double>::infinity();
  if (actual.size() != expected.size()) return kWrong;
  double difference = 0;
  double magnitude = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double want = to_double(expected[i]);
    const double miss = to_double(actual[i]) - want;
    difference += miss * miss;
    magnitude += want * want;
  }
  const double error = std::sqrt(difference / magnitude);
  return std::isnan(error) ? kWrong : error;
}

}  // namespace stoker::testing
