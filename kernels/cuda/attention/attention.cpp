#include "kernels/cuda/attention/attention.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "base/error.h"
#include "base/units.h"
#include "kernels/cuda/attention/decode.h"
#include "kernels/cuda/attention/hopper_prefill.h"
#include "kernels/cuda/attention/params.h"
#include "kernels/cuda/attention/prefill.h"
#include "kernels/cuda/attention/widen.h"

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

// What the prefill kernels read.
PagedCache prefill_cache(const PagedCache& cache) {
  return cache.layout.fp8 ? PagedCache{cache.layout.widened(), cache.widened, cache.widened_pages} : cache;
}

PrefillGroup first_group(std::span<const attention::PrefillSequence> sequences, const PagedCache& cache) {
  PrefillGroup group;
  for (const attention::PrefillSequence& sequence : sequences) {
    const int pages =
        std::max<int>({group.pages, static_cast<int>(divide_up(sequence.length, KvLayout::kPageTokens)), 1});
    if (cache.layout.fp8 && (group.sequences + 1) * pages > cache.widened_pages) break;
    group = {group.sequences + 1, pages};
  }
  if (group.sequences == 0) fail("cannot widen {} tokens into {} pages", sequences.front().length, cache.widened_pages);
  return group;
}

}  // namespace

struct PagedAttention::State {
  PagedCache cache;
  int group;
  attention::Decode decode;
  std::optional<attention::HopperPrefill> hopper;
  cuda::DeviceBuffer<int32_t> widened_table;  // 0, 1, 2, ...

  void prefill(attention::Params params, const PrefillGroup& part, cudaStream_t stream) const {
    if (cache.layout.fp8) {
      attention::widen_pages(params, part.pages, stream);
      params.cache = prefill_cache(cache);
      params.layer = 0;
      params.batch.page_table = widened_table.data();
      params.batch.page_table_stride = part.pages;
    }
    if (params.batch.window == kNoWindow) params.split = part.split;
    if constexpr (kHopperBuilt) {
      if (hopper) return hopper->launch(params, stream);
    }
    attention::portable_prefill(params, stream);
  }
};

PagedAttention::PagedAttention(const PagedCache& cache, int heads, AttentionPath path) {
  const int group = checked_group(cache.layout, heads);
  state_ = std::make_unique<State>(State{cache, group, attention::Decode(group, cache.layout.head_dim)});
  if constexpr (kHopperBuilt) {
    if (path == AttentionPath::kBest && cuda::current_gpu().compute_capability == 90 && cache.layout.head_dim <= 128) {
      state_->hopper.emplace(prefill_cache(cache));
    }
  }
  if (!cache.layout.fp8) return;
  std::vector<int32_t> table(cache.widened_pages);
  std::iota(table.begin(), table.end(), 0);
  state_->widened_table = cuda::to_device(table);
}

PagedAttention::~PagedAttention() = default;

void PagedAttention::prefill(const AttentionBatch& batch, const int32_t* query_starts, int rows, int layer,
                             std::span<const PrefillGroup> plan, cudaStream_t stream) const {
  if (rows == 0) return;
  attention::Params params{state_->cache, batch, layer, state_->group, query_starts, rows};
  for (const PrefillGroup& group : plan) {
    params.batch.sequences = group.sequences;
    state_->prefill(params, group, stream);
    params.query_starts += group.sequences;
    params.batch.kv_lengths += group.sequences;
    params.batch.page_table += int64_t{group.sequences} * batch.page_table_stride;
  }
}

std::vector<PrefillGroup> PagedAttention::plan_prefill(std::span<const attention::PrefillSequence> sequences,
                                                       std::byte* workspace) const {
  std::vector<PrefillGroup> plan;
  for (; !sequences.empty(); sequences = sequences.subspan(plan.back().sequences)) {
    PrefillGroup& group = plan.emplace_back(first_group(sequences, state_->cache));
    if constexpr (kHopperBuilt) {
      if (state_->hopper) {
        group.split =
            attention::HopperPrefill::split_keys(sequences.first(group.sequences), state_->cache.layout, state_->group);
      }
    }
    group.split.workspace = workspace;
  }
  return plan;
}

void PagedAttention::decode(const AttentionBatch& batch, int layer, cudaStream_t stream) const {
  if (batch.sequences == 0) return;
  state_->decode.launch({state_->cache, batch, layer, state_->group}, stream);
}

bool PagedAttention::uses_hopper_prefill() const { return state_->hopper.has_value(); }

}  // namespace stoker
