#pragma once

#include "kernels/cuda/attention/merge.cuh"
#include "kernels/cuda/attention/query_tile.cuh"

namespace stoker::attention {

// A tile with a run of its keys, which is all of them unless the tile is split.
struct TilePart {
  QueryTile tile;
  int first_key;
  int keys;
  int slot;  // in the workspace, or -1 for a whole tile

  constexpr int end_key() const { return first_key + keys; }
};

// The same in a batch that splits nothing.
struct WholeTile {
  QueryTile tile;
  static constexpr int first_key = 0;

  constexpr int end_key() const { return tile.end_position(); }
};

// The same in a batch with a window.
struct WindowedTile {
  QueryTile tile;
  int first_key;

  constexpr int end_key() const { return tile.end_position(); }
};

// Divides a batch into the parts that its KeySplit gives. Those of split tiles come first, and each has the slot of its
// number. The whole warp calls every function.
template <int kHeadDim, int kRows>
class TileParts : public QueryTiling<kHeadDim, kRows> {
 public:
  using QueryTiling<kHeadDim, kRows>::QueryTiling;

  __device__ __forceinline__ int part_count() const {
    return split().parts + total_size(this->params_.batch.sequences, [&](int at) { return parts_in(at, false); });
  }

  __device__ __forceinline__ TilePart find_part(int index) const {
    const Member member = find_member(index);
    const int blocks = blocks_for(member.tile.end_position(), kBlockKeys);
    const int first_key = blocks * member.rank / member.parts * kBlockKeys;
    return {.tile = member.tile,
            .first_key = first_key,
            .keys = blocks * (member.rank + 1) / member.parts * kBlockKeys - first_key,
            .slot = member.parts > 1 ? index : -1};
  }

  // Leaves a warp's normalised rows of a part, from `first_row` on, for merge().
  __device__ __forceinline__ void save(const Accumulator<kHeadDim>& output, const OnlineSoftmax<kHeadDim>& softmax,
                                       const QueryTile& tile, int slot_index, int first_row) const {
    Slot& slot = slots()[slot_index];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + thread_row(half);
      const float log_sum = softmax.log_sum(half);
      if (!this->has_row(tile, row)) continue;
      if (thread_column() == 0) slot.log_sums[row] = log_sum;
      float* to = &slot.outputs[row][0].x + thread_column();
#pragma unroll
      for (int i = 2 * half; i < output.kCount; i += 4) {
        *reinterpret_cast<float2*>(to + output.column_of(i)) = {output.values[i], output.values[i + 1]};
      }
    }
  }

  // The body of a kernel with one block for each slot. The blocks of a tile's slots share the writing of its output.
  template <typename Wait>
  __device__ __forceinline__ void merge(Wait wait_for_parts) const {
    const auto [tile, rank, parts] = find_member(blockIdx.x);
    const Slot* first = slots() + blockIdx.x - rank;
    wait_for_parts();
    for (int item = rank * blockDim.x + threadIdx.x; this->has_row(tile, item / kQuads); item += parts * blockDim.x) {
      const int row = item / kQuads;
      const auto load = [&](int part) {
        return Partial{first[part].outputs[row][item % kQuads], first[part].log_sums[row]};
      };
      const float4 sum = merge_partials<4>(parts, load).output;
      Bf16* to = this->params_.batch.output + this->offset_of(tile, row, this->params_.heads() * kHeadDim);
      reinterpret_cast<uint2*>(to)[item % kQuads] = {pack_bf16(sum.x, sum.y), pack_bf16(sum.z, sum.w)};
    }
  }

 private:
  static constexpr int kQuads = kHeadDim / 4;

  struct Slot {
    float4 outputs[kRows][kQuads];
    float log_sums[kRows];
  };
  static_assert(sizeof(Slot) <= kPartBytes);

  struct Member {
    QueryTile tile;
    int rank;
    int parts;
  };

  __device__ __forceinline__ const KeySplit& split() const { return this->params_.split; }
  __device__ __forceinline__ Slot* slots() const { return reinterpret_cast<Slot*>(split().workspace); }

  __device__ __forceinline__ int parts_of(int sequence) const {
    return split().parts_of({this->queries_of(sequence), __ldg(this->params_.batch.kv_lengths + sequence)});
  }

  // How many of the split tiles' parts, or of the whole tiles, a sequence has.
  __device__ __forceinline__ int parts_in(int sequence, bool of_split) const {
    const int parts = parts_of(sequence);
    return (parts > 1) == of_split ? this->tiles_in(sequence) * parts : 0;
  }

  __device__ __forceinline__ Member find_member(int index) const {
    const bool of_split = index < split().parts;
    const auto [sequence, offset] = locate(of_split ? index : index - split().parts, this->params_.batch.sequences,
                                           [&](int at) { return parts_in(at, of_split); });
    const int parts = parts_of(sequence);
    return {this->tile_at({sequence, offset / parts}), offset % parts, parts};
  }
};

}  // namespace stoker::attention
