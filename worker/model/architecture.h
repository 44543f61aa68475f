#pragma once

#include <set>
#include <vector>

#include "kernels/common/kv_layout.h"
#include "kernels/common/layer_kinds.h"

namespace stoker {

// RoPE over the two halves of a head.
struct Rope {
  std::vector<float> frequencies;  // head_dim / 2 of them, in radians a position
  float scale = 1;                 // of the rotated queries and keys, so the scores grow by its square
};

// In place of a layer's MLP, many small ones. A router gives each token to its `per_token` likeliest.
struct Experts {
  int count = 0;
  int per_token = 0;
  int intermediate = 0;
  bool normalized = false;  // a token's shares of its experts are scaled to a sum of 1
  std::set<int> layers;
};

// The numbers that define a decoder: RMS norms, grouped-query attention with RoPE, and a gated MLP. A file in families/
// reads them from config.json, and forward_pass.h turns them into operations.
struct Architecture {
  int vocab = 0;
  int hidden = 0;
  int intermediate = 0;
  int layers = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  bool qkv_bias = false;
  bool qk_norm = false;  // an RMS norm over each head of Q and K, before RoPE
  bool tied_embeddings = false;
  std::vector<Rope> ropes;  // one, or two if the sliding layers have their own
  int window = kNoWindow;   // of the sliding layers
  std::set<int> sliding_layers;
  Activation activation = Activation::kSilu;
  float embedding_scale = 1;
  bool output_norms = false;    // attention and the MLP have a norm after them too
  bool norms_lack_one = false;  // the files hold each norm's weights less 1
  Experts experts;
  bool fp8_files = false;  // the files may hold matrices as FP8, with scales
  bool fp8 = false;        // the worker's choice, not the model's: the layers' projections are computed in FP8
  bool fp8_kv = false;     // likewise: the KV cache holds FP8

  bool has_dense_mlp() const { return std::ssize(experts.layers) < layers; }
  int q_size() const { return heads * head_dim; }
  int kv_size() const { return kv_heads * head_dim; }
  int qkv_size() const { return q_size() + 2 * kv_size(); }
  KvLayout kv_layout() const { return {layers, kv_heads, head_dim, fp8_kv}; }
};

}  // namespace stoker
