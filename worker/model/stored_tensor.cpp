#include "worker/model/stored_tensor.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "kernels/cpu/quantize.h"
#include "worker/model/quantization_config.h"

namespace stoker {

std::string shape_text(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

void FileTensor::require_floats() const {
  if (tensor->type != SafetensorsFile::Type::kOther && tensor->type != SafetensorsFile::Type::kFp8) return;
  fail_input(
      "{}: {} has the type {}, but only BF16, F16 and F32 are supported, and F8_E4M3 for a matrix if there is a "
      "quantization_config",
      file->path(), tensor->name, one_line(tensor->type_name));
}

void FileTensor::refuse_shape(const std::string& reason) const {
  fail_input("{}: {} has the shape {}, but {}", file->path(), tensor->name, shape_text(tensor->shape), reason);
}

StoredTensor::StoredTensor(FileTensor floats) : values_(floats) { floats.require_floats(); }

StoredTensor::StoredTensor(FileTensor fp8_values, FileTensor scales) : values_(fp8_values), scales_(scales) {
  scales.require_floats();
  using Shape = std::vector<int64_t>;
  const int64_t rows = shape().front();
  const Shape blocks{static_cast<int64_t>(divide_up(rows, kScaleBlock)),
                     static_cast<int64_t>(divide_up(shape().back(), kScaleBlock))};
  const Shape& given = scales.tensor->shape;
  if (std::ranges::all_of(given, [](int64_t size) { return size == 1; })) {
    rows_of_scale_ = rows;
  } else if (given == blocks) {
    rows_of_scale_ = kScaleBlock;
    scales_in_row_ = blocks.back();
  } else if (given != Shape{rows} && given != Shape{rows, 1}) {
    scales.refuse_shape(
        formatted("its matrix takes one scale, [{}, 1] by rows or {} by blocks", rows, shape_text(blocks)));
  }
}

std::vector<float> StoredTensor::read_scales(uint64_t first_row, uint64_t last_row) const {
  const uint64_t first = first_row / rows_of_scale_;
  return scales_.file->read_floats(*scales_.tensor, first * scales_in_row_,
                                   (last_row / rows_of_scale_ + 1 - first) * scales_in_row_);
}

void StoredTensor::read_as_bf16(uint64_t first, std::span<std::byte> into) const {
  if (scales_.tensor == nullptr) return values_.file->read_as_bf16(*values_.tensor, first, into);
  std::vector<Fp8> values(into.size() / sizeof(Bf16));
  if (values.empty()) return;
  read_fp8(first, std::as_writable_bytes(std::span(values)));
  const uint64_t width = shape().back();
  const uint64_t columns_of_scale = scales_in_row_ == 1 ? width : kScaleBlock;
  const std::vector<float> scales = read_scales(first / width, (first + values.size() - 1) / width);
  std::vector<Bf16> numbers(values.size());
  for (uint64_t done = 0; done < values.size();) {
    const uint64_t row = (first + done) / width;
    const uint64_t column = (first + done) % width;
    const uint64_t count =
        std::min({columns_of_scale - column % columns_of_scale, width - column, values.size() - done});
    const uint64_t line = row / rows_of_scale_ - first / width / rows_of_scale_;
    cpu::dequantize({&values[done], count}, scales[line * scales_in_row_ + column / columns_of_scale], &numbers[done]);
    done += count;
  }
  std::memcpy(into.data(), numbers.data(), numbers.size() * sizeof(Bf16));
}

void StoredTensor::read_fp8(uint64_t first, std::span<std::byte> into) const {
  values_.file->read_bytes(*values_.tensor, first, into);
}

std::vector<float> StoredTensor::read_row_scales(uint64_t first_row, size_t rows) const {
  const std::vector<float> scales = read_scales(first_row, first_row + rows - 1);
  std::vector<float> of_rows(rows);
  for (size_t i = 0; i < rows; ++i) of_rows[i] = scales[(first_row + i) / rows_of_scale_ - first_row / rows_of_scale_];
  return of_rows;
}

}  // namespace stoker
