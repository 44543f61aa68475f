#pragma once

#include <algorithm>
#include <bit>
#include <compare>
#include <cstdint>
#include <tuple>
#include <variant>

#include "kernels/cuda/elementwise/elementwise.h"
#include "kernels/cuda/elementwise/routing.h"

namespace stoker::cuda {

// What becomes of a projection's products.
enum class Finish : uint8_t {
  kStore,       // written as bf16
  kStoreFloat,  // written as float
  kAdd,         // added to the bf16 that is there
  kSwiGlu,      // apply_gate() with SiLU: the output has half the columns
  kRope,        // rope_and_store(): the output's K and V are left undefined
};

struct ProjectionShape {
  int columns = 0;
  int inner = 0;  // a multiple of 8, or of 16 in FP8
  Finish finish = Finish::kStore;
  int rows = 0;
  bool fp8 = false;  // both factors are quantised; the columns are a multiple of 16, and the output is bf16
  int sms = 0;       // those of the SmShare that it runs in, or 0 on the whole GPU
  // A grouped shape has a matrix for each expert, and a row of output for each choice of its Routing.
  int experts = 0;
  int per_token = 1;

  constexpr int output_rows() const { return rows * per_token; }
  // Of either factor.
  constexpr int row_bytes() const { return inner * static_cast<int>(fp8 ? sizeof(Fp8) : sizeof(Bf16)); }

  bool operator==(const ProjectionShape&) const = default;
  // Shapes that differ only in their rows are neighbours.
  auto operator<=>(const ProjectionShape& other) const {
    return std::tie(sms, fp8, columns, inner, finish, experts, per_token, rows) <=>
           std::tie(other.sms, other.fp8, other.columns, other.inner, other.finish, other.experts, other.per_token,
                    other.rows);
  }
};

// finish(norm(input) * transpose(weights)). Pointers are to device memory and aligned to 256 bytes.
struct Projection {
  ProjectionShape shape;
  const Bf16* input = nullptr;    // [rows][inner]
  RmsNorm norm;                   // skipped if it has no weights
  const Bf16* weights = nullptr;  // [columns][inner]; no kernel in flight writes these or the norm's
  void* output = nullptr;         // [rows][output_stride(shape)]
  RopeStore rope;                 // for Finish::kRope
  Parts addend;                   // what the projection before has left to add to the input; only with a norm

  // For a shape in FP8.
  Fp8Matrix fp8_weights;                      // in place of `weights`
  bool gated = false;                         // as in Quantization
  Fp8Matrix fp8_input;                        // the Projector sets it, to where it has quantised the input
  Activation activation = Activation::kSilu;  // if it is gated

  // For a grouped shape, whose finish is kStore or kSwiGlu.
  Routing routing;
  bool input_by_choice = false;  // the input has a row for each choice, and not one for all choices of a token

  const void* weight_values() const { return shape.fp8 ? static_cast<const void*>(fp8_weights.values) : weights; }
  const void* input_values() const { return shape.fp8 ? static_cast<const void*>(fp8_input.values) : input; }
  constexpr int input_rows() const { return input_by_choice ? shape.output_rows() : shape.rows; }
  constexpr int input_row_of(int choice) const { return input_by_choice ? choice : choice / shape.per_token; }
};

// In elements. Rows are padded so that they stay aligned, whatever the number of columns.
constexpr int output_stride(const ProjectionShape& shape) {
  return ((shape.finish == Finish::kSwiGlu ? shape.columns / 2 : shape.columns) + 7) / 8 * 8;
}

// Row counts that share a tuning and a graph: 1, 2, 4, 8, then multiples of 16, then four in each doubling.
constexpr int row_bucket(int rows) {
  const auto power = static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)));
  const int step = std::max(std::min(power, 16), power / 8);
  return (rows + step - 1) / step * step;
}

// cuBLASLt applies scales by row and column only in tiles of 128 by 128, of which few rows make too few for the SMs.
constexpr bool scales_afterwards(const ProjectionShape& shape) { return shape.fp8 && row_bucket(shape.rows) < 512; }

// The bare matrix product within a shape.
constexpr ProjectionShape gemm_of(ProjectionShape shape) {
  if (shape.finish == Finish::kSwiGlu || shape.finish == Finish::kRope || scales_afterwards(shape)) {
    shape.finish = Finish::kStore;
  }
  return shape;
}

// Our own kernel for few rows, with the norm and the finish fused in.
struct SkinnyVariant {
  int stages = 0;  // how far it reads ahead, in steps of 32 KiB for each block

  bool operator==(const SkinnyVariant&) const = default;
};

// Our own kernel for up to 128 rows on Hopper, fused likewise.
struct MediumVariant {
  int columns = 0;  // of each cluster of blocks
  int splits = 1;   // the blocks of a cluster, which divide the inner dimension

  bool operator==(const MediumVariant&) const = default;
};

// Our own kernel for more than 128 rows on Hopper, with any finish but RoPE fused in.
struct LargeVariant {
  int columns = 0;  // of each tile
  int splits = 1;   // the parts into which the inner dimension is divided, for another kernel to add up

  bool operator==(const LargeVariant&) const = default;
};

// Our own kernel for grouped shapes.
struct GroupedVariant {
  int rows = 0;     // of one expert, in each block
  int columns = 0;  // in each block

  bool operator==(const GroupedVariant&) const = default;
};

// A cuBLASLt algorithm, by the values of its cublasLtMatmulAlgoConfigAttributes_t.
struct LtAlgorithm {
  int id = 0;
  int tile = 0;
  int stages = 0;
  int cluster = 0;
  int inner_shape = 0;
  int split_k = 1;
  int reduction = 0;
  int swizzle = 0;
  int custom = 0;

  bool operator==(const LtAlgorithm&) const = default;
};

// One way to compute a projection.
using Method = std::variant<SkinnyVariant, LtAlgorithm, MediumVariant, LargeVariant, GroupedVariant>;

}  // namespace stoker::cuda
