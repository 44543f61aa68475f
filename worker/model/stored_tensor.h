#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "worker/model/safetensors.h"

namespace stoker {

// An entry of a file, which outlives it.
struct FileTensor {
  const SafetensorsFile* file = nullptr;
  const SafetensorsFile::Tensor* tensor = nullptr;

  // Each throws a bad-input Error that names the file and the tensor.
  void require_floats() const;
  [[noreturn]] void refuse_shape(const std::string& reason) const;
};

std::string shape_text(const std::vector<int64_t>& shape);

// The numbers of a tensor: floats as a file has them, or a matrix of FP8 values times their scales. Any thread may
// call.
class StoredTensor {
 public:
  // Each throws a bad-input Error if a type or the shape of the scales does not fit.
  explicit StoredTensor(FileTensor floats);
  StoredTensor(FileTensor fp8_values, FileTensor scales);

  const std::vector<int64_t>& shape() const { return values_.tensor->shape; }

  // Fills `into` with the numbers from number `first` on, as bf16.
  void read_as_bf16(uint64_t first, std::span<std::byte> into) const;

  // Whether it is FP8 with one scale in each row, as an Fp8Matrix is. Only then may the other two be called.
  bool is_fp8_by_rows() const { return scales_.tensor != nullptr && scales_in_row_ == 1; }
  void read_fp8(uint64_t first, std::span<std::byte> into) const;
  std::vector<float> read_row_scales(uint64_t first_row, size_t rows) const;

 private:
  // The scales from those of `first_row` to those of `last_row`.
  std::vector<float> read_scales(uint64_t first_row, uint64_t last_row) const;

  FileTensor values_;
  FileTensor scales_;
  uint64_t rows_of_scale_ = 1;
  uint64_t scales_in_row_ = 1;
};

}  // namespace stoker
