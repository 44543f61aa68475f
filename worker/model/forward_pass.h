#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "worker/model/weight_layout.h"

// What a model computes, as a list of operations that every back end runs. They act on a step's rows: the residual
// stream, and what the operation before has left. A uint64_t is where a bf16 tensor begins in the weights region.

namespace stoker {

inline constexpr const char* kEmbeddingTensor = "model.embed_tokens.weight";
inline constexpr const char* kLmHeadTensor = "lm_head.weight";

// Normalises the residual stream and projects it to Q, K and V. Adds the bias, normalises and rotates each head of Q
// and K, and writes K and V to the cache.
struct ProjectQkv {
  int layer = 0;
  uint64_t norm = 0;
  WeightMatrix matrix;  // the rows of Q, then K, then V
  std::optional<uint64_t> bias;
  std::optional<uint64_t> q_norm;
  std::optional<uint64_t> k_norm;
  int rope = 0;  // which of the architecture's
};

// Causal attention of those queries.
struct Attend {
  int layer = 0;
  int window = kNoWindow;
};

// Normalises the residual stream, projects it, and leaves activation(gate) * up.
struct ProjectGated {
  uint64_t norm = 0;
  WeightMatrix matrix;  // the rows of the gate, then those of up
};

// Projects what Attend or ProjectGated has left, and adds it to the residual stream.
struct AddProjection {
  enum class Input : uint8_t { kAttended, kGated };

  Input input = Input::kAttended;
  WeightMatrix matrix;
  std::optional<uint64_t> output_norm;
};

// Normalises the residual stream, and adds to each row its shares of the SwiGLU MLPs that the router chooses for it.
struct MixExperts {
  uint64_t norm = 0;
  WeightMatrix router;   // a row for each expert; always bf16
  WeightMatrix gate_up;  // each expert's in turn, as in ProjectGated
  WeightMatrix down;     // each expert's in turn
};

using Operation = std::variant<ProjectQkv, Attend, ProjectGated, AddProjection, MixExperts>;

// A token's scaled embedding begins its residual stream. After the operations, a norm and `lm_head` give its logits.
struct ForwardPass {
  explicit ForwardPass(const Architecture& architecture);

  WeightLayout layout;
  WeightMatrix embedding;
  std::vector<Operation> operations;
  uint64_t final_norm = 0;
  WeightMatrix lm_head;  // the embedding, if they are tied
};

// The weights that a decode step must read. An untied embedding is left out, and so are the experts that would be idle
// if the tokens chose at random.
uint64_t decode_weight_bytes(const Architecture& architecture, int sequences);

}  // namespace stoker
