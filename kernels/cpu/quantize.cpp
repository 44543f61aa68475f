#include "kernels/cpu/quantize.h"

#include <array>

namespace stoker::cpu {
namespace {

constexpr std::array<Bf16, 256> kWidened = [] {
  std::array<Bf16, 256> table;
  for (size_t bits = 0; bits < table.size(); ++bits) table[bits] = to_bf16(widen_fp8({static_cast<uint8_t>(bits)}));
  return table;
}();

float number(float value) { return value; }
float number(Bf16 value) { return to_float(value); }

// Magnitudes are compared as integers, among which NaN is the largest.
template <typename Value>
float scale_of(std::span<const Value> row) {
  int32_t largest = 0;
  for (const Value value : row) largest = std::max(largest, std::bit_cast<int32_t>(number(value)) & 0x7fffffff);
  return fp8_scale(std::bit_cast<float>(largest));
}

}  // namespace

float quantize_row(std::span<const Bf16> row, Fp8* values) {
  const float scale = scale_of(row);
  const float inverse = 1 / scale;
  for (size_t i = 0; i < row.size(); ++i) values[i].bits = to_fp8(to_float(row[i]) * inverse).bits;
  return scale;
}

float quantize_in_place(std::span<float> row) {
  const float scale = scale_of<float>(row);
  const float inverse = 1 / scale;
  for (float& value : row) value = to_float(kWidened[to_fp8(value * inverse).bits]);
  return scale;
}

void widen(std::span<const Fp8> values, Bf16* wide) {
  for (const Fp8 value : values) *wide++ = kWidened[value.bits];
}

void dequantize(std::span<const Fp8> values, float scale, Bf16* numbers) {
  for (const Fp8 value : values) (numbers++)->bits = to_bf16(to_float(kWidened[value.bits]) * scale).bits;
}

}  // namespace stoker::cpu
