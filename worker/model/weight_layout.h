#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernels/common/fp8.h"
#include "worker/model/architecture.h"

namespace stoker {

// A matrix of the weights region, row-major as [out][in]. Offsets are in bytes from the region's start.
struct WeightMatrix {
  int rows = 0;
  int width = 0;
  uint64_t values = 0;             // bf16, or Fp8 if there are scales
  std::optional<uint64_t> scales;  // [rows] of float

  uint64_t value_bytes() const { return uint64_t{scales ? 1U : 2U} * rows * width; }

  WeightMatrix slice(int first_row, int count) const;

  // Empty if it is bf16.
  Fp8Matrix as_fp8(const std::byte* region) const {
    if (!scales) return {};
    return {reinterpret_cast<const Fp8*>(region + values), reinterpret_cast<const float*>(region + *scales)};
  }
};

// A tensor of the model's files, and its place in the weights region.
struct WeightTensor {
  std::string name;
  std::vector<int64_t> shape;
  uint64_t offset = 0;
  uint64_t bytes = 0;
  std::optional<uint64_t> scales;  // if it is held as FP8, the offset of its rows' scales
  bool is_norm = false;
};

// Where each tensor lies in the weights region. Every back end uses the same layout, so a region can be copied from one
// device to another.
struct WeightLayout {
  // One tensor's rows of a matrix or vector that several tensors make up.
  struct Part {
    std::string name;
    int rows = 0;
  };

  WeightLayout() = default;
  // That of the architecture's ForwardPass.
  explicit WeightLayout(const Architecture& architecture);

  // Each adds to the end of the region, aligned to 256 bytes. Vectors and norms are bf16.
  uint64_t add_norm(std::string name, int size);
  uint64_t add_vector(const std::vector<Part>& parts);
  WeightMatrix add_matrix(const std::vector<Part>& parts, int width, bool fp8);

  std::vector<WeightTensor> tensors;  // in the order of their offsets
  uint64_t total_bytes = 0;

 private:
  uint64_t reserve(uint64_t bytes);
};

// Produces the bytes that belong at `offset` of a region. Several threads may call it at once.
using FillFunction = std::function<void(uint64_t offset, std::span<std::byte> into)>;

}  // namespace stoker
