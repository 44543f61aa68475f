#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/fp8.h"
#include "kernels/cpu/routines.h"
#include "kernels/cpu/thread_pool.h"

namespace stoker::cpu {

// The instruction sets that this processor can run, the fastest first.
std::vector<const Routines*> usable_routines();

// Where the token behind one row of a step stands.
struct TokenPlace {
  int32_t position = 0;
  const int32_t* pages = nullptr;  // of its sequence, from the first token on
};

// One layer's attention. The pointers to weights are null where the architecture lacks them.
struct AttentionLayer {
  void* kv = nullptr;
  KvLayout layout;
  int layer = 0;
  int heads = 0;
  const Bf16* bias = nullptr;
  const Bf16* q_norm = nullptr;
  const Bf16* k_norm = nullptr;
  float norm_epsilon = 0;
  int window = kNoWindow;
};

// As in kernels/reference/layers.h. The experts are in range even if a logit is NaN.
void choose_experts(std::span<const float> logits, bool normalized, std::span<ExpertShare> chosen);

// The operations of kernels/reference/layers.h, threaded and vectorised, on rows of float. A row's bits depend on
// neither the other rows nor the number of threads. One thread calls it.
class Kernels {
 public:
  Kernels(int threads, const Routines& routines) : pool_(threads), routines_(routines) {}

  ThreadPool& pool() { return pool_; }

  void matmul(const float* input, const Bf16* weights, int rows, int columns, int inner, float* output);
  // The input is first quantised, in place.
  void matmul(float* input, const Fp8Matrix& weights, int rows, int columns, int inner, float* output);
  void rms_norm(const float* input, const Bf16* weights, int rows, int width, float epsilon, float* output);
  void apply_gate(const float* gate_up, int rows, int intermediate, Activation activation, float* output);
  void add(const float* addend, int rows, int width, float* sum);

  // Writes each token's cosines and then its sines, times `scale`. They serve every layer.
  void rope_angles(std::span<const TokenPlace> places, std::span<const float> frequencies, float scale, float* angles);
  // Leaves the rotated queries where they were in `qkv`.
  void rope_and_store(float* qkv, const float* angles, std::span<const TokenPlace> places, const AttentionLayer& layer);
  // Takes the queries from rows [Q, K, V].
  void attention(const float* qkv, std::span<const TokenPlace> places, const AttentionLayer& layer, float* output);

 private:
  template <typename Work>
  void for_each_row(int64_t rows, Work work);
  template <typename Work>
  void for_each_strip(int columns, int inner, Work work);

  ThreadPool pool_;
  const Routines& routines_;
};

}  // namespace stoker::cpu
