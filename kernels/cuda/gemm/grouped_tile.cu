// The grouped GEMM in CUDA Tile C++, for bf16. The compiler chooses the threads, the instructions and the pipeline. A
// block takes some columns of one expert, in two halves, and goes through that expert's rows. For SwiGLU the halves
// are the gate's and the up's.
//
// A newer nvcc than the rest needs compiles this file alone, and grouped_tile_launch.cpp launches its kernels.

#include <cuda_bf16.h>
#include <cuda_tile.h>

namespace {

namespace ct = cuda::tiles;
using namespace ct::literals;
using Bf16 = __nv_bfloat16;

constexpr int kHalfColumns = 32;
constexpr int kStepValues = 64;

template <int kHeight, int kWidth>
__tile__ auto count_up() {
  return ct::iota<ct::tile<int, ct::shape<kHeight, kWidth>>>();
}

__tile__ auto start_of(auto rows, int width) { return ct::element_cast<long>(rows) * width; }

template <int kRows>
__tile__ void multiply(const Bf16* input, const Bf16* weights, Bf16* output, const int* counts, const int* members,
                       int max_rows, int choices_per_input, int columns, int inner, int gated) {
  using Sums = ct::tile<float, ct::shape<kRows, kHalfColumns>>;
  input = ct::assume_aligned(input, 16_ic);
  weights = ct::assume_aligned(weights, 16_ic);
  output = ct::assume_aligned(output, 16_ic);
  inner = ct::assume_divisible(inner, 8_ic);
  const int expert = ct::bid().y;
  const int count = ct::load(counts + expert);
  const int width = ct::assume_divisible(gated ? columns / 2 : columns, 8_ic);
  const int first = ct::assume_divisible(static_cast<int>(ct::bid().x) * (gated ? 1 : 2) * kHalfColumns, 8_ic);
  const int distance = gated ? width : kHalfColumns;
  const auto lines = first + count_up<kHalfColumns, 1>();
  const auto low_weights = weights + start_of(expert * columns + ct::min(lines, width - 1), inner);
  const auto high_weights = weights + start_of(expert * columns + ct::min(lines + distance, columns - 1), inner);

  for (const int first_member : ct::irange(0, count, kRows)) {
    const auto member = first_member + count_up<kRows, 1>();
    const auto choice = ct::load(members + expert * max_rows + ct::min(member, count - 1));
    const auto rows = input + start_of(choice / choices_per_input, inner);
    auto low = ct::zeros<Sums>();
    auto high = ct::zeros<Sums>();
    for (const int step : ct::irange(0, (inner + kStepValues - 1) / kStepValues)) {
      const auto at = step * kStepValues + count_up<1, kStepValues>();
      const auto values = ct::load_masked(rows + at, at < inner, Bf16{});
      low = ct::mma(values, ct::transpose(ct::load_masked(low_weights + at, at < inner, Bf16{})), low);
      high = ct::mma(values, ct::transpose(ct::load_masked(high_weights + at, at < inner, Bf16{})), high);
    }

    const auto column = first + count_up<1, kHalfColumns>();
    const auto to = output + start_of(choice, width) + column;
    if (gated) {
      low = low / (1.0F + ct::exp(-low)) * high;
    } else {
      ct::store_masked(to + kHalfColumns, ct::element_cast<Bf16>(high),
                       member < count && column + kHalfColumns < width);
    }
    ct::store_masked(to, ct::element_cast<Bf16>(low), member < count && column < width);
  }
}

}  // namespace

extern "C" [[cutile::hint(0, occupancy = 2)]] __tile_global__ void grouped_32(const Bf16* input, const Bf16* weights,
                                                                              Bf16* output, const int* counts,
                                                                              const int* members, int max_rows,
                                                                              int choices_per_input, int columns,
                                                                              int inner, int gated) {
  multiply<32>(input, weights, output, counts, members, max_rows, choices_per_input, columns, inner, gated);
}

extern "C" __tile_global__ void grouped_128(const Bf16* input, const Bf16* weights, Bf16* output, const int* counts,
                                            const int* members, int max_rows, int choices_per_input, int columns,
                                            int inner, int gated) {
  multiply<128>(input, weights, output, counts, members, max_rows, choices_per_input, columns, inner, gated);
}
