// Compiled once for each instruction set, with STOKER_ROUTINES naming the table to define. It calls no inline
// function of the standard library, of which the linker might keep the copy with the widest instructions.

#include "kernels/cpu/routines.h"

#include "kernels/cpu/simd.h"

namespace stoker::cpu {
namespace {

constexpr int kPageTokens = KvLayout::kPageTokens;
constexpr float kMinusInfinity = -__builtin_inff();

// A tile's sums and operands fill the 32 registers of AVX-512, or the 16 of the others.
constexpr int kTileRows = 6;
constexpr int kTileColumns = kLanes == 16 ? 4 : 2;

template <int Rows, int Columns>
[[gnu::flatten]] void multiply_tile(const Product& product, int row, int column) {
  const int64_t inner = product.inner;
  const float* input = product.input + row * inner;
  const Bf16* weights = product.weights + column * inner;
  Floats sums[Rows][Columns] = {};
  for_each_vector(product.inner, [&](int index, int lanes) {
    Floats right[Columns];
#pragma GCC unroll 4
    for (int c = 0; c < Columns; ++c) {
      right[c] = load(weights + c * inner + index, lanes);
      // The hardware's prefetcher stops at every page, which would leave decoding well short of the memory's speed.
      if (c % 2 == 0) __builtin_prefetch(weights + (inner + index) * Columns + c * kLanes);
    }
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Floats left = load(input + r * inner + index, lanes);
#pragma GCC unroll 4
      for (int c = 0; c < Columns; ++c) sums[r][c] = multiply_add(left, right[c], sums[r][c]);
    }
  });
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    float* output = product.output + (row + r) * product.output_stride + column;
#pragma GCC unroll 4
    for (int c = 0; c < Columns; ++c) output[c] = sum_lanes(sums[r][c]);
  }
}

template <int Rows = kTileRows>
void multiply(const Product& product, int row) {
  for (; row + Rows <= product.rows; row += Rows) {
    int column = 0;
    for (; column + kTileColumns <= product.columns; column += kTileColumns) {
      multiply_tile<Rows, kTileColumns>(product, row, column);
    }
    for (; column < product.columns; ++column) multiply_tile<Rows, 1>(product, row, column);
  }
  if constexpr (Rows > 1) multiply<Rows - 1>(product, row);
}

// One head's softmax over the pages seen so far.
struct RunningSoftmax {
  float largest = kMinusInfinity;
  float total = 0;
  float decay = 0;                  // by which the last page shrank all earlier weights
  float weights[kPageTokens] = {};  // of the last page

  void add_page(float* scores, int tokens, float scale) {
    for (int token = tokens; token < kPageTokens; ++token) scores[token] = kMinusInfinity;
    Floats peaks = splat(largest);
    for (int token = 0; token < kPageTokens; token += kLanes) peaks = larger(peaks, load(scores + token));
    float peak = largest;
    for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;

    Floats sums{};
    for (int token = 0; token < kPageTokens; token += kLanes) {
      const Floats exponentials = exp_nonpositive((load(scores + token) - peak) * scale);
      store(weights + token, exponentials);
      sums += exponentials;
    }
    decay = exp_nonpositive(splat((largest - peak) * scale))[0];
    total = total * decay + sum_lanes(sums);
    largest = peak;
  }
};

// Adds a page's weighted values to `Columns` vectors of each head's output.
template <int Heads, int Columns>
[[gnu::always_inline]] inline void mix_tile(const RunningSoftmax* softmax, const Bf16* values, int tokens, int head_dim,
                                            float* output, int lanes) {
  Floats sums[Heads][Columns] = {};
  for (int token = 0; token < tokens; ++token) {
#pragma GCC unroll 4
    for (int c = 0; c < Columns; ++c) {
      const Floats value = load(values + token * head_dim + c * kLanes, lanes);
#pragma GCC unroll 6
      for (int h = 0; h < Heads; ++h) sums[h][c] = multiply_add(splat(softmax[h].weights[token]), value, sums[h][c]);
    }
  }
#pragma GCC unroll 6
  for (int h = 0; h < Heads; ++h) {
#pragma GCC unroll 4
    for (int c = 0; c < Columns; ++c) {
      float* to = output + h * head_dim + c * kLanes;
      store(to, load(to, lanes) * softmax[h].decay + sums[h][c], lanes);
    }
  }
}

template <int Heads>
void attend_tile(const HeadGroup& group, int head) {
  const int head_dim = group.head_dim;
  const float scale = 1 / __builtin_sqrtf(static_cast<float>(head_dim));
  float* output = group.output + head * head_dim;
  std::memset(output, 0, Heads * head_dim * sizeof(float));
  RunningSoftmax softmax[Heads];
  for (int first = group.first, tokens = 0; first < group.length; first += tokens) {
    const int in_page = kPageTokens - first % kPageTokens;
    tokens = group.length - first < in_page ? group.length - first : in_page;
    const int64_t page = group.pages[first / kPageTokens] * group.page_elements + first % kPageTokens * head_dim;
    float scores[Heads * kPageTokens];
    multiply<Heads>({group.queries + head * head_dim, group.keys + page, scores, Heads, tokens, head_dim, kPageTokens},
                    0);
    for (int h = 0; h < Heads; ++h) softmax[h].add_page(scores + h * kPageTokens, tokens, scale);

    const Bf16* values = group.values + page;
    int index = 0;
    for (; index + kTileColumns * kLanes <= head_dim; index += kTileColumns * kLanes) {
      mix_tile<Heads, kTileColumns>(softmax, values + index, tokens, head_dim, output + index, kLanes);
    }
    for (; index < head_dim; index += kLanes) {
      const int lanes = head_dim - index < kLanes ? head_dim - index : kLanes;
      mix_tile<Heads, 1>(softmax, values + index, tokens, head_dim, output + index, lanes);
    }
  }
  for (int h = 0; h < Heads; ++h, output += head_dim) {
    for_each_vector(head_dim,
                    [&](int i, int lanes) { store(output + i, load(output + i, lanes) / softmax[h].total, lanes); });
  }
}

template <int Heads = 4>
void attend(const HeadGroup& group, int head) {
  for (; head + Heads <= group.heads; head += Heads) attend_tile<Heads>(group, head);
  if constexpr (Heads > 1) attend<Heads - 1>(group, head);
}

[[gnu::flatten]] void rms_norm(const float* input, const Bf16* weights, int width, float epsilon, float* output) {
  Floats squares{};
  for_each_vector(width, [&](int index, int lanes) {
    const Floats values = load(input + index, lanes);
    squares = multiply_add(values, values, squares);
  });
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / static_cast<float>(width) + epsilon);
  for_each_vector(width, [&](int index, int lanes) {
    store(output + index, load(input + index, lanes) * scale * load(weights + index, lanes), lanes);
  });
}

[[gnu::flatten]] void apply_gate(const float* gate, const float* up, int width, Activation activation, float* output) {
  for_each_vector(width, [&](int index, int lanes) {
    const Floats x = load(gate + index, lanes);
    const Floats argument = sigmoid_argument(activation, x);
    const Floats small = exp_nonpositive(-larger(argument, -argument));
    const Floats sigmoid = (x < 0 ? small : splat(1)) / (1 + small);
    store(output + index, x * sigmoid * load(up + index, lanes), lanes);
  });
}

}  // namespace

constexpr Routines STOKER_ROUTINES{
    .name = kLanes == 16 ? "avx512" : (kLanes == 8 ? "avx2" : "baseline"),
    .multiply = [](const Product& product) { multiply(product, 0); },
    .attend = [](const HeadGroup& group) { attend(group, 0); },
    .rms_norm = rms_norm,
    .apply_gate = apply_gate,
};

}  // namespace stoker::cpu
