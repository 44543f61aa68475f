#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cute/arch/util.hpp>
#include <type_traits>
#include <utility>

#include "kernels/cuda/attention/fragments.cuh"
#include "kernels/cuda/attention/key_split.h"
#include "kernels/cuda/attention/tensor_map.h"

// The two products of attention on wgmma. Each call starts one asynchronous batch for a warpgroup's 64 rows.

namespace stoker::attention {

namespace gmma = cute::SM90::GMMA;

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
inline constexpr int kWarpgroupRows = kWarpgroupWarps * kWarpRows;

// kRows rows of kHeadDim values in shared memory, as the copy engine delivers them.
template <int kHeadDim, int kRows>
struct alignas(1024) Panels {
  static constexpr int kCount = kHeadDim / kPanelColumns;

  Bf16 values[kCount][kRows][kPanelColumns];

  // Describes to wgmma the operand that begins at a row and column. Its offsets count 16 bytes.
  __device__ __forceinline__ uint64_t descriptor(int row, int column) const {
    constexpr int kRowUnits = sizeof(values[0][0]) / 16;
    cute::GmmaDescriptor layout;
    layout.bitfield.layout_type_ = static_cast<uint8_t>(gmma::LayoutType::B128);
    layout.bitfield.stride_byte_offset_ = 8 * kRowUnits;
    layout.bitfield.leading_byte_offset_ = kRows * kRowUnits;
    layout.reg32_[0] += cute::cast_smem_ptr_to_uint(this) / 16 + (column / kPanelColumns * kRows + row) * kRowUnits +
                        column % kPanelColumns / 8;
    return layout;
  }
};

// Keeps the compiler from moving uses of the registers across the start or the end of a batch.
template <int kColumns>
__device__ __forceinline__ void pin(Accumulator<kColumns>& sum) {
#pragma unroll
  for (int i = 0; i < sum.kCount; ++i) cute::warpgroup_fence_operand(sum.values[i]);
}

template <int kColumns>
__device__ __forceinline__ void pin(Operands<kColumns>& operands) {
#pragma unroll
  for (int i = 0; i < kColumns / 4; ++i) cute::warpgroup_fence_operand(operands.steps[i / 4].pairs[i % 4]);
}

template <typename Atom, int kColumns, typename... Inputs>
__device__ __forceinline__ void start_atom(Accumulator<kColumns>& sum, gmma::ScaleOut keep, const Inputs&... inputs) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Atom::fma(inputs..., sum.values[kIndex]..., keep);
  }(std::make_index_sequence<Accumulator<kColumns>::kCount>());
}

// scores = the queries from `first_row` on, times the keys.
template <int kHeadDim, int kRows>
__device__ __forceinline__ void start_scores(Accumulator<kBlockKeys>& scores, const Panels<kHeadDim, kRows>& queries,
                                             int first_row, const Panels<kHeadDim, kBlockKeys>& keys) {
  using Atom = gmma::MMA_64x128x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>;
  pin(scores);
  cute::warpgroup_arrive();
#pragma unroll
  for (int column = 0; column < kHeadDim; column += 16) {
    start_atom<Atom>(scores, column == 0 ? gmma::ScaleOut::Zero : gmma::ScaleOut::One,
                     queries.descriptor(first_row, column), keys.descriptor(0, column));
  }
  cute::warpgroup_commit_batch();
}

// output += weights times values.
template <int kHeadDim>
__device__ __forceinline__ void start_values(Accumulator<kHeadDim>& output, Operands<kBlockKeys>& weights,
                                             const Panels<kHeadDim, kBlockKeys>& values) {
  using Atom = std::conditional_t<kHeadDim == 64, gmma::MMA_64x64x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>,
                                  gmma::MMA_64x128x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::MN>>;
  pin(output);
  pin(weights);
  cute::warpgroup_arrive();
#pragma unroll
  for (int step = 0; step < kBlockKeys / 16; ++step) {
    const auto& [a, b, c, d] = weights.steps[step].pairs;
    start_atom<Atom>(output, gmma::ScaleOut::One, a, b, c, d, values.descriptor(16 * step, 0));
  }
  cute::warpgroup_commit_batch();
}

// Waits for all batches but the latest kPending, among them the one that writes `sum`.
template <int kPending, int kColumns>
__device__ __forceinline__ void finish_product(Accumulator<kColumns>& sum) {
  cute::warpgroup_wait<kPending>();
  pin(sum);
}

}  // namespace stoker::attention
