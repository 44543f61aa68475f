#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/fp8.h"
#include "worker/model/stored_tensor.h"

namespace stoker {

// A matrix of a file as an Fp8Matrix. It is quantised as it is read, unless it is stored as one. Any thread may call.
class QuantizedTensor {
 public:
  explicit QuantizedTensor(const StoredTensor& tensor);

  // Each fills `into` with the bytes of one half of an Fp8Matrix, from byte `offset` of it on.
  void read_values(uint64_t offset, std::span<std::byte> into) const;
  void read_scales(uint64_t offset, std::span<std::byte> into) const;

 private:
  std::vector<Fp8> quantize(uint64_t first_row, uint64_t rows) const;

  StoredTensor tensor_;
  uint64_t width_;
  // 0 until a row has been read. The scales follow the values in a region, so few rows are read twice.
  mutable std::vector<std::atomic<float>> scales_;
};

}  // namespace stoker
