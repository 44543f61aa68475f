// The grouped GEMM in CUDA Tile C++, for bf16. The compiler chooses the threads, the instructions and the pipeline. A
// block takes some columns of one expert, in two halves, and goes through that expert's rows. For SwiGLU the halves
// are the gate's and the up's.
//
// A newer nvcc than the rest needs compiles this file alone, and grouped_tile_launch.cpp launches its kernel. That nvcc
// puts a temporary of a class type, such as Bf16{}, on the GPU's heap, so constants must be tiles.

#include <cuda_bf16.h>
#include <cuda_tile.h>

#include "kernels/cuda/gemm/grouped_tile.h"

namespace {

namespace ct = cuda::tiles;
using namespace ct::literals;
using stoker::cuda::grouped::kTileRows;
using Bf16 = __nv_bfloat16;

constexpr int kHalfColumns = stoker::cuda::grouped::kTileColumns / 2;
constexpr int kStepValues = 128;

template <int kHeight, int kWidth>
__tile__ auto count_up() {
  return ct::iota<ct::tile<int, ct::shape<kHeight, kWidth>>>();
}

__tile__ auto start_of(auto rows, int width) { return ct::element_cast<long>(rows) * width; }

// The hints keep the pipeline short. Several blocks on an SM hide the memory's latency better than a long one does.
__tile__ auto load_inputs(auto from, auto mask) {
  auto values = ct::zeros<ct::tile_load_t<decltype(from)>>();
  [[cutile::hint(0, latency = 1)]] values = ct::load_masked(from, mask, values);
  return values;
}

__tile__ auto load_weights(auto view, int matrix, int half, int step) {
  typename decltype(view)::view_tile_type values;
  [[cutile::hint(0, latency = 1)]] values = view.load_masked(matrix, half, step);
  return ct::reshape(values, ct::shape<kHalfColumns, kStepValues>{});
}

}  // namespace

// An expert has one matrix of `width` lines, or two if `gated`.
extern "C" [[cutile::hint(0, occupancy = 6)]] __tile_global__ void grouped_tile(const Bf16* input, const Bf16* weights,
                                                                                Bf16* output, const int* counts,
                                                                                const int* members, int max_rows,
                                                                                int choices_per_input, int matrices,
                                                                                int width, int inner, int gated) {
  input = ct::assume_aligned(input, 16_ic);
  weights = ct::assume_aligned(weights, 16_ic);
  output = ct::assume_aligned(output, 16_ic);
  inner = ct::assume_divisible(inner, 8_ic);
  width = ct::assume_divisible(width, 8_ic);
  const ct::partition_view view{ct::tensor_span{weights, ct::extents{matrices, width, inner}},
                                ct::shape<1, kHalfColumns, kStepValues>{}};
  const int expert = ct::bid().y;
  const int count = ct::load(counts + expert);
  const int matrix = expert * (1 + gated);
  const int low_half = static_cast<int>(ct::bid().x) * (2 - gated);
  const int high_half = ct::min(low_half + 1 - gated, (width - 1) / kHalfColumns);  // no load may lie wholly outside

  for (const int first_member : ct::irange(0, count, kTileRows)) {
    const auto member = first_member + count_up<kTileRows, 1>();
    const auto choice = ct::load(members + expert * max_rows + ct::min(member, count - 1));
    const auto rows = input + start_of(choice / choices_per_input, inner);
    // The weights are the left factor, because wgmma needs 64 lines there.
    auto low = ct::zeros<ct::tile<float, ct::shape<kHalfColumns, kTileRows>>>();
    auto high = low;
    for (const int step : ct::irange(0, (inner + kStepValues - 1) / kStepValues)) {
      const auto at = step * kStepValues + count_up<1, kStepValues>();
      const auto values = ct::transpose(load_inputs(rows + at, at < inner));
      low = ct::mma(load_weights(view, matrix, low_half, step), values, low);
      high = ct::mma(load_weights(view, matrix + gated, high_half, step), values, high);
    }

    const auto column = low_half * kHalfColumns + count_up<1, kHalfColumns>();
    const auto to = output + start_of(choice, width) + column;
    if (gated) {
      low = ct::div(low, 1.0F + ct::exp(-low), ct::round_approximate_t{}) * high;
    } else {
      ct::store_masked(to + kHalfColumns, ct::element_cast<Bf16>(ct::transpose(high)),
                       member < count && column + kHalfColumns < width);
    }
    ct::store_masked(to, ct::element_cast<Bf16>(ct::transpose(low)), member < count && column < width);
  }
}
