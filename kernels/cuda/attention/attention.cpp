#include "kernels/cuda/attention/attention.h"

#include <optional>

#include "base/error.h"
#include "kernels/cuda/attention/decode.h"
#include "kernels/cuda/attention/hopper_prefill.h"
#include "kernels/cuda/attention/params.h"
#include "kernels/cuda/attention/prefill.h"

namespace stoker {
namespace {

// Without CUTLASS, HopperPrefill is declared but not defined.
constexpr bool kHopperBuilt = STOKER_CUTLASS;

int checked_group(const KvLayout& layout, int heads) {
  if (layout.head_dim != 64 && layout.head_dim != 128 && layout.head_dim != 256) {
    fail_input("cannot run attention on the GPU with heads of size {}: only 64, 128 and 256 are supported",
               layout.head_dim);
  }
  const int group = layout.kv_heads > 0 ? heads / layout.kv_heads : 0;
  if (group < 1 || group > attention::kMaxGroup || group * layout.kv_heads != heads) {
    fail_input("cannot run attention on the GPU with {} query heads and {} KV heads: each KV head must serve 1 to {}",
               heads, layout.kv_heads, attention::kMaxGroup);
  }
  return group;
}

}  // namespace

struct PagedAttention::State {
  PagedCache cache;
  int group;
  attention::Decode decode;
  std::optional<attention::HopperPrefill> hopper;
};

PagedAttention::PagedAttention(const PagedCache& cache, int heads, AttentionPath path) {
  const int group = checked_group(cache.layout, heads);
  state_ = std::make_unique<State>(State{cache, group, attention::Decode(group, cache.layout.head_dim)});
  if constexpr (kHopperBuilt) {
    if (path == AttentionPath::kBest && cuda::current_gpu().compute_capability == 90 && cache.layout.head_dim <= 128) {
      state_->hopper.emplace(cache);
    }
  }
}

PagedAttention::~PagedAttention() = default;

void PagedAttention::prefill(const AttentionBatch& batch, const int32_t* query_starts, int rows, int layer,
                             cudaStream_t stream, const attention::KeySplit& split) const {
  if (batch.sequences == 0 || rows == 0) return;
  const attention::Params params{state_->cache,
                                 batch,
                                 layer,
                                 state_->group,
                                 query_starts,
                                 rows,
                                 batch.window == kNoWindow ? split : attention::KeySplit{}};
  if constexpr (kHopperBuilt) {
    if (state_->hopper) return state_->hopper->launch(params, stream);
  }
  attention::portable_prefill(params, stream);
}

attention::KeySplit PagedAttention::split_keys(std::span<const attention::PrefillSequence> sequences,
                                               std::byte* workspace) const {
  attention::KeySplit split;
  if constexpr (kHopperBuilt) {
    if (state_->hopper) split = attention::HopperPrefill::split_keys(sequences, state_->cache.layout, state_->group);
  }
  split.workspace = workspace;
  return split;
}

void PagedAttention::decode(const AttentionBatch& batch, int layer, cudaStream_t stream) const {
  if (batch.sequences == 0) return;
  state_->decode.launch({state_->cache, batch, layer, state_->group}, stream);
}

bool PagedAttention::uses_hopper_prefill() const { return state_->hopper.has_value(); }

}  // namespace stoker
