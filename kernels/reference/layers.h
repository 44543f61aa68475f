#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/bf16.h"
#include "kernels/common/kv_layout.h"
#include "kernels/common/layer_kinds.h"

// Plain, single-threaded definitions of the operations in a decoder layer, which the fast kernels of every back end
// are tested against. Matrices are row-major, sums are taken in double, and only what is stored as bf16 is rounded.

namespace stoker::reference {

std::vector<float> to_floats(std::span<const Bf16> values);
std::vector<Bf16> to_bf16s(std::span<const float> values);

// input [rows][inner] times the transpose of weights [columns][inner]. Returns [rows][columns].
std::vector<float> matmul(std::span<const float> input, std::span<const Bf16> weights, int inner);

// The numbers that stand for rows [rows][width] in FP8: each row is scaled so that its largest magnitude is FP8's,
// rounded to the nearest value, and scaled back.
std::vector<float> round_to_fp8(std::span<const float> rows, int width);

// matmul() of both factors after round_to_fp8().
std::vector<float> fp8_matmul(std::span<const float> input, std::span<const Bf16> weights, int inner);

// Scales each row of input [rows][weights.size()] to a mean square of one, then multiplies by the weights.
std::vector<float> rms_norm(std::span<const float> input, std::span<const Bf16> weights, float epsilon);

// activation(gate) * up, for rows [gate, up] of 2 * intermediate values. Returns [rows][intermediate].
std::vector<float> apply_gate(std::span<const float> gate_up, int intermediate,
                              Activation activation = Activation::kSilu);

// A token's `count` likeliest experts, the lower one first among equals. A share is the softmax of the router's logits,
// over all experts or, if `normalized`, over those chosen.
std::vector<ExpertShare> choose_experts(std::span<const float> logits, int count, bool normalized);

// One layer's view of the KV cache, for one sequence.
struct SequenceCache {
  KvLayout layout;
  int layer = 0;
  std::span<const int32_t> pages;  // from the sequence's first token on
};

struct RopeParams {
  int heads = 0;
  std::span<const float> frequencies;  // head_dim / 2; an angle is the float product of position and frequency
  std::span<const Bf16> bias;          // over a whole row of qkv, or empty
  std::span<const Bf16> q_norm;        // [head_dim], or empty
  std::span<const Bf16> k_norm;        // likewise
  float norm_epsilon = 0;
};

// For rows [Q, K, V] of consecutive tokens from `position` on: adds the bias, normalises each head of Q and K,
// rotates them (element i with i + head_dim / 2), and writes K and V to `kv`. Returns Q as [rows][heads][head_dim].
std::vector<float> rope_and_store(std::span<const float> qkv, int position, const RopeParams& params,
                                  const SequenceCache& cache, std::span<Bf16> kv);

// Causal attention, scaled by 1 / sqrt(head_dim), of queries [rows][heads][head_dim] for consecutive tokens from
// `position` on. `kv` already holds those tokens too. Returns the shape of the queries.
std::vector<float> attention(std::span<const float> queries, int heads, int position, const SequenceCache& cache,
                             std::span<const Bf16> kv, int window = kNoWindow);

}  // namespace stoker::reference
