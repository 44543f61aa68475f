#include "worker/model/quantized_tensor.h"

#include <algorithm>
#include <cstring>

#include "base/units.h"
#include "kernels/cpu/quantize.h"

namespace stoker {

QuantizedTensor::QuantizedTensor(const StoredTensor& tensor)
    : tensor_(tensor), width_(tensor.shape().back()), scales_(tensor.is_fp8_by_rows() ? 0 : tensor.shape().front()) {}

void QuantizedTensor::read_values(uint64_t offset, std::span<std::byte> into) const {
  if (tensor_.is_fp8_by_rows()) return tensor_.read_fp8(offset, into);
  constexpr uint64_t kBlockValues = 32 * kKiB;  // few enough to stay in the cache
  while (!into.empty()) {
    const uint64_t skipped = offset % width_;
    const std::vector<Fp8> values =
        quantize(offset / width_, divide_up(std::min(skipped + into.size(), kBlockValues + skipped), width_));
    const size_t count = std::min(into.size(), values.size() - skipped);
    std::memcpy(into.data(), &values[skipped], count);
    into = into.subspan(count);
    offset += count;
  }
}

void QuantizedTensor::read_scales(uint64_t offset, std::span<std::byte> into) const {
  const uint64_t first_row = offset / sizeof(float);
  const uint64_t end_row = divide_up(offset + into.size(), sizeof(float));
  std::vector<float> scales;
  if (tensor_.is_fp8_by_rows()) scales = tensor_.read_row_scales(first_row, end_row - first_row);
  for (uint64_t row = first_row + scales.size(); row < end_row; ++row) {
    if (scales_[row] == 0) quantize(row, 1);
    scales.push_back(scales_[row]);
  }
  std::ranges::copy(std::as_bytes(std::span(scales)).subspan(offset % sizeof(float), into.size()), into.begin());
}

std::vector<Fp8> QuantizedTensor::quantize(uint64_t first_row, uint64_t rows) const {
  std::vector<Bf16> numbers(rows * width_);
  tensor_.read_as_bf16(first_row * width_, std::as_writable_bytes(std::span(numbers)));
  std::vector<Fp8> values(numbers.size());
  for (uint64_t row = 0; row < rows; ++row) {
    scales_[first_row + row] = cpu::quantize_row({&numbers[row * width_], width_}, &values[row * width_]);
  }
  return values;
}

}  // namespace stoker
