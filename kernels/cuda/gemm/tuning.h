#pragma once

#include <map>
#include <string>
#include <string_view>

#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda {

// All that a measurement depends on.
struct TuningKey {
  std::string gpu;
  std::string driver;
  std::string cuda;
  std::string kernels;
};

// The best method for each shape, whose rows are a row_bucket(). docs/internals/tuning.md describes the file.
struct Tuning {
  TuningKey key;
  std::map<ProjectionShape, Method> methods;
  std::string objective;  // what `stoker tune` searched for, if it wrote the file
};

std::string format_tuning(const Tuning& tuning);

// Of any format and key.
bool is_tuning_file(std::string_view text);

// Throws a bad-input Error that says why, if the text is malformed or was measured under another key.
Tuning parse_tuning(std::string_view text, const TuningKey& key);

// Like parse_tuning(), but logs the reason and returns a tuning without methods. Empty text needs no reason.
Tuning usable_tuning(std::string_view text, const TuningKey& key);

// "4096x14336 add", "4096x14336 add fp8 on 32 SMs" or "2048x768 store by 8 of 128 experts", without the rows.
std::string shape_name(const ProjectionShape& shape);

// "skinny_stages = 4"
std::string format_method(const Method& method);

}  // namespace stoker::cuda
