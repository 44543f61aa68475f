#pragma once

#include "base/json_node.h"

namespace stoker {

// The side of the square blocks of a matrix that may share a scale in a file.
inline constexpr int kScaleBlock = 128;

// False if config.json has no `quantization_config`. Throws a bad-input Error unless that describes FP8 weights with a
// scale for each tensor, row or block.
bool declares_fp8_files(const JsonNode& quantization);

}  // namespace stoker
