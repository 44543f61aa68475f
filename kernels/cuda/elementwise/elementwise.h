#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "kernels/common/bf16.h"
#include "kernels/common/fp8.h"
#include "kernels/common/kv_layout.h"
#include "kernels/common/layer_kinds.h"

// The small operations between GEMMs. Each call enqueues one kernel. Pointers are to device memory and aligned to 16
// bytes, matrices are row-major, and widths are multiples of 8.

namespace stoker::cuda {

// In place of a token id: the token that the sampler last wrote at index `sample`.
constexpr int32_t fed_token(int32_t sample) { return -1 - sample; }

// The rotations of a step's rows by one RoPE, which are computed once for all layers.
struct RopeTable {
  const float* frequencies = nullptr;  // [frequency_count], or null if there is no such RoPE
  float scale = 1;
  float2* rotations = nullptr;  // [rows][frequency_count]: cosine and sine, times the scale
};

struct Embedding {
  int rows = 0;
  const int32_t* tokens = nullptr;   // [rows]: ids, or fed_token()
  const int32_t* sampled = nullptr;  // what fed_token() refers to
  const Bf16* table = nullptr;       // [vocab][width]
  int width = 0;
  Bf16* output = nullptr;              // [rows][width]
  const int32_t* positions = nullptr;  // [rows]
  int frequency_count = 0;
  std::array<RopeTable, 2> ropes{};
  float scale = 1;  // of the output
};

void embed(const Embedding& embedding, cudaStream_t stream);

// output[i] = input[indices[i]], for `rows` rows.
void gather_rows(const Bf16* input, const int32_t* indices, int rows, int width, Bf16* output, cudaStream_t stream);

// A matrix that a GEMM has left unfinished: the sum of some parts, times the scales of its FP8 factors if it has them.
struct Parts {
  static constexpr int kMost = 4;

  const Bf16* values = nullptr;  // [count][rows][width]
  int count = 0;
  const float* row_scales = nullptr;
  const float* column_scales = nullptr;  // no kernel in flight writes these
};

// Writes the matrix to `output`, or with `add` adds it to what is there.
void finish_parts(const Parts& parts, int rows, int width, bool add, Bf16* output, cudaStream_t stream);

struct RmsNorm {
  const Bf16* weights = nullptr;
  float epsilon = 0;
};

// The `addend`, unless it has no parts, is first added to the input in place.
void rms_norm(const Bf16* input, const Parts& addend, int rows, int width, RmsNorm norm, Bf16* output,
              cudaStream_t stream);

// The same without an addend, but the results are added to `sums`.
void add_rms_norm(const Bf16* input, int rows, int width, RmsNorm norm, Bf16* sums, cudaStream_t stream);

// activation(gate) * up, from rows [gate, up] of 2 * width values to rows of `width`.
void apply_gate(const Bf16* gate_up, int rows, int width, Activation activation, Bf16* output, cudaStream_t stream);

// Room for an Fp8Matrix.
struct Fp8Rows {
  Fp8* values = nullptr;
  float* scales = nullptr;
};

// The step before a product in FP8, with the norm or the activation that precedes that product.
struct Quantization {
  const Bf16* input = nullptr;
  int rows = 0;
  int width = 0;       // of the output
  RmsNorm norm;        // skipped if it has no weights
  bool gated = false;  // the input is what apply_gate() takes, and there is no norm
  Fp8Rows output;
  Activation activation = Activation::kSilu;  // if it is gated
  Parts addend;                               // as for rms_norm(); its row scales may be the output's
};

void quantize(const Quantization& quantization, cudaStream_t stream);

// Where a token's keys and values go. A padding row has kNoSlot, and writes none.
constexpr int32_t kv_slot(int32_t page, int32_t position) {
  return page * KvLayout::kPageTokens + position % KvLayout::kPageTokens;
}
inline constexpr int32_t kNoSlot = -1;

// What happens to rows [Q, K, V]: add the bias, normalise and rotate each head of Q and K, store K and V in the cache.
struct RopeStore {
  int heads = 0;
  KvLayout layout;  // head_dim is 64, 128 or 256
  int layer = 0;
  void* cache = nullptr;
  const int32_t* slots = nullptr;     // [rows], from kv_slot()
  const float2* rotations = nullptr;  // [rows][head_dim / 2], from embed()
  const Bf16* bias = nullptr;         // over a whole row, or null
  RmsNorm q_norm;                     // both or neither have weights
  RmsNorm k_norm;

  constexpr int all_heads() const { return heads + 2 * layout.kv_heads; }
  constexpr bool is_rotated(int head) const { return head < heads + layout.kv_heads; }
};

// Q goes to its place in `qkv`, which may be where the products are.
void rope_and_store(const Parts& products, Bf16* qkv, int rows, const RopeStore& rope, cudaStream_t stream);

}  // namespace stoker::cuda
