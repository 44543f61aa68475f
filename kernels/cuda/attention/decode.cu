// Decode reads each page once, so its speed is that of memory. The pages of all sequences and KV heads form one list,
// of which each block takes an equal run, however ragged the lengths. Within a block each warp takes 16 tokens of
// every page through a pipeline of its own, with the heads of the group as the rows of its products.

#include <vector>

#include "kernels/cuda/attention/decode.h"
#include "kernels/cuda/attention/decode_stage.cuh"
#include "kernels/cuda/attention/merge.cuh"
#include "kernels/cuda/attention/ragged.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::attention {
namespace {

constexpr int kWarps = kPageTokens / kWarpTokens;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kMostBlocksPerSm = 3;
constexpr int kMinRunPages = 2;  // shorter runs cost more to merge than they save
constexpr int kMergeBatch = 16;
static_assert(kMaxGroup <= kWarpRows);

template <int kDim, typename PageElement>
struct Shape {
  static constexpr int kHeadDim = kDim;
  using Element = PageElement;
  using Stage = WarpStage<kHeadDim, Element>;
  // FP8 takes more instructions for each byte, and so more warps to keep up with the memory.
  static constexpr int kBlocksPerSm = sizeof(Element) == 1 && kHeadDim <= 128 ? kMostBlocksPerSm : 2;
  // The largest heads leave room for their queries.
  static constexpr int kWarpBytes = kHeadDim == 256 ? 16384 : 49152 / kBlocksPerSm;
  static constexpr int kStages = kWarpBytes / sizeof(Stage);
};

// A thread's fragments of the queries, which it alone uses. The registers have no room for those of the largest heads.
template <int kHeadDim>
class Queries {
 public:
  static constexpr int kSteps = kHeadDim / 16;
  static constexpr bool kInRegisters = kHeadDim <= 128;
  using Room = uint4[kInRegisters ? 1 : kSteps * kThreads];

  __device__ __forceinline__ explicit Queries(Room& room) : room_(room) {}

  __device__ __forceinline__ void set(int step, const Operand& operand) {
    if constexpr (kInRegisters) {
      steps_[step] = operand;
    } else {
      room_[step * kThreads + threadIdx.x] = {operand.pairs[0], operand.pairs[1], operand.pairs[2], operand.pairs[3]};
    }
  }

  __device__ __forceinline__ Operand at(int step) const {
    if constexpr (kInRegisters) return steps_[step];
    const uint4 pairs = room_[step * kThreads + threadIdx.x];
    return {{pairs.x, pairs.y, pairs.z, pairs.w}};
  }

 private:
  Room& room_;
  Operand steps_[kSteps];
};

template <typename Shape>
struct Shared {
  typename Shape::Stage stages[Shape::kStages][kWarps];
  float log_sums[kWarps][kWarpRows];
  typename Queries<Shape::kHeadDim>::Room queries;
};

__device__ __forceinline__ int pages_for(int length) { return blocks_for(length, kPageTokens); }

// What a sequence's query sees. The pages before its window are left out, and its length counts from the next one.
struct Visible {
  int skipped_pages;
  int length;

  __device__ __forceinline__ static Visible of(const Params& params, int sequence) {
    const int whole = __ldg(params.batch.kv_lengths + sequence);
    const int skipped = static_cast<unsigned>(max(whole - params.batch.window, 0)) / kPageTokens;
    return {skipped, whole - skipped * kPageTokens};
  }
};

// A position in the list of pages, which is ordered by sequence, KV head and page.
struct Cursor : Visible {
  int sequence;
  int kv_head;
  int page;

  __device__ __forceinline__ bool at_last_page() const { return (page + 1) * kPageTokens >= length; }

  // How many of the tokens from this warp's first on belong to the sequence.
  __device__ __forceinline__ int tokens_left(int warp) const {
    return length - page * kPageTokens - warp * kWarpTokens;
  }

  // There must be a next page.
  __device__ __forceinline__ void advance(const Params& params) {
    page = at_last_page() ? 0 : page + 1;
    if (page > 0 || ++kv_head < params.cache.layout.kv_heads) return;
    kv_head = 0;
    do {
      static_cast<Visible&>(*this) = Visible::of(params, ++sequence);
    } while (length == 0);
  }
};

// A block's part of the list.
struct Run {
  int stride;  // from one block's first page to the next's
  int pages;   // none if 0 or less
  Cursor start;

  // `cursor` is at the run's page `index`.
  __device__ __forceinline__ Split split_at(const Cursor& cursor, int index) const {
    const int first_page = blockIdx.x * stride + index - cursor.page;
    const int first_block = first_page / stride;
    return {first_block, (first_page + pages_for(cursor.length) - 1) / stride - first_block + 1};
  }
};

__device__ __forceinline__ Run find_run(const Params& params) {
  const auto size_of = [&](int sequence) {
    return pages_for(Visible::of(params, sequence).length) * params.cache.layout.kv_heads;
  };
  const int total = total_size(params.batch.sequences, size_of);
  const int stride = max(blocks_for(total, gridDim.x), kMinRunPages);
  const int first = blockIdx.x * stride;
  if (first >= total) return {};

  const auto [sequence, offset] = locate(first, params.batch.sequences, size_of);
  const Visible visible = Visible::of(params, sequence);
  const int pages = pages_for(visible.length);
  return {stride, min(stride, total - first), {visible, sequence, offset / pages, offset % pages}};
}

// Copies a warp's share of each page of a run, in order.
template <typename Shape>
class PageLoader {
 public:
  __device__ __forceinline__ PageLoader(const Params& params, const Run& run, int warp)
      : params_(params), cursor_(run.start), pages_left_(run.pages), warp_(warp) {
    look_up_page();
  }

  // Whether the next page holds the token that the kernel ahead of this one may still be writing.
  __device__ __forceinline__ bool next_is_fresh() const { return pages_left_ > 0 && cursor_.at_last_page(); }

  // Commits one group of copies, also after the last page.
  __device__ __forceinline__ void start_next(typename Shape::Stage& stage) {
    if (pages_left_ > 0) {
      const KvLayout& layout = params_.cache.layout;
      const auto* keys = static_cast<const typename Shape::Element*>(params_.cache.base) +
                         layout.keys(page_, params_.layer, cursor_.kv_head) + warp_ * kWarpTokens * Shape::kHeadDim;
      const int valid = cursor_.tokens_left(warp_);
      start_copy_rows<kWarpThreads, Reads::kOnce>(stage.page.keys, keys, valid);
      start_copy_rows<kWarpThreads, Reads::kOnce>(stage.page.values, keys + layout.values(0, 0, 0), valid);
      if (--pages_left_ > 0) {
        cursor_.advance(params_);
        look_up_page();
      }
    }
    commit_copies();
  }

 private:
  // Done a page early, to hide the latency.
  __device__ __forceinline__ void look_up_page() {
    page_ = __ldg(pages_of(params_, cursor_.sequence) + cursor_.skipped_pages + cursor_.page);
  }

  const Params& params_;
  Cursor cursor_;
  int pages_left_;
  int warp_;
  int page_ = 0;
};

template <typename Shape, int kHeadDim>
__device__ __forceinline__ void load_queries(Queries<kHeadDim>& queries, const Params& params, const Cursor& cursor) {
  const Bf16* first = params.batch.queries + int64_t{cursor.sequence} * params.batch.query_stride +
                      cursor.kv_head * params.group * kHeadDim;
#pragma unroll
  for (int step = 0; step < queries.kSteps; ++step) {
    uint2 halves[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = thread_row(half);
      if (row < params.group) halves[half] = Shape::Stage::load_query(first + row * kHeadDim + 16 * step);
    }
    queries.set(step, {{halves[0].x, halves[1].x, halves[0].y, halves[1].y}});
  }
}

// Leaves a warp's result where the rest of the block can read it.
template <int kHeadDim, typename Stage>
__device__ __forceinline__ void share_result(Accumulator<kHeadDim>& output, const OnlineSoftmax<kHeadDim>& softmax,
                                             int group, Stage& stage, float (&log_sums)[kWarpRows]) {
  softmax.normalize(output);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float log_sum = softmax.log_sum(half);
    if (thread_column() == 0) log_sums[thread_row(half)] = log_sum;
  }
  stage.store_result(output, group);
  __syncthreads();
}

// Merges the warps' results for a head. If other blocks have parts of it, the last to finish merges those too.
template <typename Shape>
__device__ __forceinline__ void finish_head(const Params& params, const SplitWorkspace& workspace, const Cursor& head,
                                            const Split& split, Shared<Shape>& shared, int stage) {
  constexpr int kRowItems = Shape::kHeadDim / 4;
  const int items = params.group * kRowItems;
  auto* result = reinterpret_cast<uint2*>(params.batch.output) +
                 (int64_t{head.sequence} * params.cache.layout.kv_heads + head.kv_head) * items;
  const auto store = [&](int item, const float4& value) {
    result[item] = {pack_bf16(value.x, value.y), pack_bf16(value.z, value.w)};
  };

  const int own_slot = workspace.slot(split, blockIdx.x - split.first_block);
  for (int item = threadIdx.x; item < items; item += kThreads) {
    const int row = item / kRowItems;
    const Partial merged = merge_partials<kWarps>(kWarps, [&](int warp) {
      return Partial{shared.stages[stage][warp].load_result(row, item % kRowItems), shared.log_sums[warp][row]};
    });
    if (split.blocks == 1) {
      store(item, merged.output);
    } else {
      workspace.outputs[own_slot * items + item] = merged.output;
      if (item % kRowItems == 0) workspace.log_sums[own_slot * params.group + row] = merged.log_sum;
    }
  }
  // Either way the block passes a barrier before the stage is used again.
  if (split.blocks == 1) return __syncthreads();
  if (!workspace.arrives_last(split)) return;

  for (int item = threadIdx.x; item < items; item += kThreads) {
    const Partial merged = merge_partials<kMergeBatch>(split.blocks, [&](int member) {
      const int slot = workspace.slot(split, member);
      return Partial{__ldcg(workspace.outputs + slot * items + item),
                     __ldcg(workspace.log_sums + slot * params.group + item / kRowItems)};
    });
    store(item, merged.output);
  }
}

// Padding rows are not in the list of pages. They lie side by side, and a head costs as much as two pages, so the block
// that had them all would end long after the others.
template <int kHeadDim>
__device__ __forceinline__ void clear_padding_rows(const Params& params) {
  const int packs = params.heads() * kHeadDim * sizeof(Bf16) / sizeof(uint4);
  for (int64_t row = blockIdx.x; row < params.batch.sequences; row += gridDim.x) {
    if (__ldg(params.batch.kv_lengths + row) > 0) continue;
    cuda::wait_for_earlier_kernels();
    auto* output = reinterpret_cast<uint4*>(params.batch.output) + row * packs;
    for (int pack = threadIdx.x; pack < packs; pack += kThreads) output[pack] = {};
  }
}

template <typename Shape>
__global__ __launch_bounds__(kThreads, Shape::kBlocksPerSm) void decode_kernel(const __grid_constant__ Params params,
                                                                               const SplitWorkspace workspace) {
  constexpr int kHeadDim = Shape::kHeadDim;
  constexpr int kStages = Shape::kStages;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<Shape>*>(memory);

  const Run run = find_run(params);
  // Block 0 has pages or a padding row and waits, so the kernel still ends after those before it.
  if (run.pages == 0) return clear_padding_rows<kHeadDim>(params);

  const int warp = warp_index();
  PageLoader<Shape> loader(params, run, warp);
#pragma unroll 1
  for (auto& stage : shared.stages) {
    if (loader.next_is_fresh()) cuda::wait_for_earlier_kernels();
    loader.start_next(stage[warp]);
  }
  cuda::wait_for_earlier_kernels();
  cuda::let_next_kernel_start();  // any sooner, and its blocks would fill the SMs with requests ahead of ours
  clear_padding_rows<kHeadDim>(params);

  Cursor cursor = run.start;
  Queries<kHeadDim> queries(shared.queries);
  load_queries<Shape>(queries, params, cursor);
  Accumulator<kHeadDim> output[1] = {};
  OnlineSoftmax<kHeadDim> softmax[1];
  for (int index = 0; index < run.pages; ++index) {
    // The shuffle changes nothing, but with one stage it keeps the compiler from holding all its addresses in
    // registers.
    auto& stage = shared.stages[index % kStages][kStages > 1 ? warp : __shfl_sync(kAllLanes, warp, index)];
    wait_for_copies<kStages - 1>();
    __syncwarp();
    Accumulator<kWarpTokens> scores[1] = {};
    add_scores(scores, [&](int, int step) { return queries.at(step); }, stage.page.keys);
    scores[0].mask_after({cursor.tokens_left(warp) - 1, cursor.tokens_left(warp) - 1});
    const int before_window = cursor.tokens_left(warp) - params.batch.window;
    if (before_window > 0) scores[0].mask_before({before_window, before_window});
    add_values(output, softmax, scores, stage.page.values);
    __syncwarp();

    const Cursor used = cursor;
    const bool more = index + 1 < run.pages;
    if (more) cursor.advance(params);
    if (used.at_last_page() || !more) {
      if (more) load_queries<Shape>(queries, params, cursor);
      share_result(output[0], softmax[0], params.group, stage, shared.log_sums[warp]);
      finish_head(params, workspace, used, run.split_at(used, index), shared, index % kStages);
      output[0] = {};
      softmax[0] = {};
    }
    loader.start_next(stage);
  }
}

template <typename Shape>
void launch_blocks(int sms, const Params& params, const SplitWorkspace& workspace, cudaStream_t stream) {
  const cuda::LaunchShape shape{
      .grid = sms * Shape::kBlocksPerSm, .block = kThreads, .shared_bytes = sizeof(Shared<Shape>)};
  cuda::launch(decode_kernel<Shape>, shape, stream, params, workspace);
}

template <typename Element>
auto launcher_for(int head_dim) {
  if (head_dim == 64) return launch_blocks<Shape<64, Element>>;
  return head_dim == 128 ? launch_blocks<Shape<128, Element>> : launch_blocks<Shape<256, Element>>;
}

}  // namespace

Decode::Decode(int group, int head_dim)
    : sms_(cuda::current_gpu().sm_count),
      outputs_(SplitWorkspace::kSlotsPerBlock * kMostBlocksPerSm * sms_ * group * head_dim),
      log_sums_(SplitWorkspace::kSlotsPerBlock * kMostBlocksPerSm * sms_ * group),
      arrivals_(cuda::to_device(std::vector<unsigned>(kMostBlocksPerSm * sms_))) {}

void Decode::launch(const Params& params, cudaStream_t stream) const {
  const SplitWorkspace workspace{reinterpret_cast<float4*>(outputs_.data()), log_sums_.data(), arrivals_.data()};
  const KvLayout& layout = params.cache.layout;
  const auto start = layout.fp8 ? launcher_for<Fp8>(layout.head_dim) : launcher_for<Bf16>(layout.head_dim);
  start(sms_, params, workspace, stream);
}

}  // namespace stoker::attention
