#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/quantize.h"
#include "tests/kernels/gpu_support.h"

namespace stoker::testing {

// Seeded values on both sides.
struct Tensor {
  Tensor(size_t count, uint64_t seed, float deviation = 1)
      : host(random_bf16(count, seed, deviation)), device(cuda::to_device(host)) {}

  std::vector<Bf16> host;
  cuda::DeviceBuffer<Bf16> device;
};

// Room for rows in FP8.
struct Fp8Buffer {
  Fp8Buffer(size_t rows, size_t width) : values(rows * width), scales(rows) {}

  Fp8Matrix fill(std::span<const Bf16> numbers) {
    const size_t width = numbers.size() / scales.size();
    std::vector<Fp8> host_values(numbers.size());
    std::vector<float> host_scales(scales.size());
    for (size_t row = 0; row < scales.size(); ++row) {
      host_scales[row] = cpu::quantize_row(numbers.subspan(row * width, width), &host_values[row * width]);
    }
    values = cuda::to_device(host_values);
    scales = cuda::to_device(host_scales);
    return {values.data(), scales.data()};
  }

  cuda::DeviceBuffer<Fp8> values;
  cuda::DeviceBuffer<float> scales;
};

}  // namespace stoker::testing
