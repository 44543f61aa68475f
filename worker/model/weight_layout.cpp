#include "worker/model/weight_layout.h"

#include <utility>

#include "base/units.h"
#include "kernels/common/bf16.h"
#include "worker/model/forward_pass.h"

namespace stoker {

WeightMatrix WeightMatrix::slice(int first_row, int count) const {
  WeightMatrix part{first_row, width, values, scales};
  part.values += part.value_bytes();
  if (part.scales) *part.scales += sizeof(float) * first_row;
  part.rows = count;
  return part;
}

WeightLayout::WeightLayout(const Architecture& architecture) : WeightLayout(ForwardPass(architecture).layout) {}

uint64_t WeightLayout::reserve(uint64_t bytes) {
  constexpr uint64_t kAlignmentBytes = 256;
  return std::exchange(total_bytes, total_bytes + round_up(bytes, kAlignmentBytes));
}

uint64_t WeightLayout::add_norm(std::string name, int size) {
  const uint64_t offset = add_vector({{std::move(name), size}});
  tensors.back().is_norm = true;
  return offset;
}

uint64_t WeightLayout::add_vector(const std::vector<Part>& parts) {
  const uint64_t offset = add_matrix(parts, 1, /*fp8=*/false).values;
  for (WeightTensor& tensor : std::span(tensors).last(parts.size())) tensor.shape.pop_back();
  return offset;
}

WeightMatrix WeightLayout::add_matrix(const std::vector<Part>& parts, int width, bool fp8) {
  WeightMatrix matrix{.width = width};
  for (const Part& part : parts) matrix.rows += part.rows;
  matrix.values = reserve((fp8 ? sizeof(Fp8) : sizeof(Bf16)) * matrix.rows * width);
  if (fp8) matrix.scales = reserve(sizeof(float) * matrix.rows);
  for (int first_row = 0; const auto& [name, rows] : parts) {
    const WeightMatrix place = matrix.slice(std::exchange(first_row, first_row + rows), rows);
    tensors.push_back({name, {rows, width}, place.values, place.value_bytes(), place.scales});
  }
  return matrix;
}

}  // namespace stoker
