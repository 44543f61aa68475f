#pragma once

#include <span>

#include "kernels/common/bf16.h"
#include "kernels/common/fp8.h"

// Rows to and from FP8, as kernels/common/fp8.h defines. A row that is not finite gets a scale that is not.

namespace stoker::cpu {

// Writes as many values as the row has, and returns its scale.
float quantize_row(std::span<const Bf16> row, Fp8* values);

// The same, but each value takes its number's place, as a float.
float quantize_in_place(std::span<float> row);

// Exact, since bf16 has every value of FP8.
void widen(std::span<const Fp8> values, Bf16* wide);

// Each value times `scale`, rounded.
void dequantize(std::span<const Fp8> values, float scale, Bf16* numbers);

}  // namespace stoker::cpu
