#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::testing {

struct Heads {
  int head_dim = 0;
  int group = 0;
  int kv_heads = 2;
};

using Sequence = attention::PrefillSequence;

// A seeded batch on the GPU, laid out to expose wrong reads and writes: the pages are shuffled, unused table entries
// point far outside the cache, and every unused slot, the gaps between the rows of queries and the output hold NaN.
// The output has a spare row at its end, and `first_row` more at its start.
class AttentionProblem {
 public:
  static constexpr int kLayers = 2;

  struct Options {
    int layer = 1;
    int first_row = 0;
    float query_deviation = 1.5;
    int window = kNoWindow;
    bool fp8 = false;
    int widened_pages = 256;
  };

  AttentionProblem(const Heads& heads, const std::vector<Sequence>& sequences, const Options& options);

  PagedAttention make_attention(AttentionPath path = AttentionPath::kBest) const;
  std::vector<PrefillGroup> plan(const PagedAttention& attention) const;
  void prefill(const PagedAttention& attention, cudaStream_t stream) const;
  void decode(const PagedAttention& attention, cudaStream_t stream) const;

  // Changes the lengths in device memory. None may exceed the one it began with.
  void set_lengths(const std::vector<int32_t>& lengths);

  // Waits for the GPU, and leaves NaN for the next kernel.
  std::vector<Bf16> take_output() const;

  // Compares each head of each row with the reference, and checks that the spare rows were not written.
  ::testing::AssertionResult is_right(const std::vector<Bf16>& output) const;

 private:
  int row_elements() const { return heads_ * layout_.head_dim; }
  int query_stride() const { return row_elements() + 8; }
  void fill_pages();
  void fill_queries();
  AttentionBatch batch() const;
  std::vector<float> expected(size_t sequence) const;

  Options options_;
  std::vector<Sequence> sequences_;
  KvLayout layout_;
  int heads_;
  int table_stride_ = 1;
  std::vector<int32_t> starts_;
  std::vector<int32_t> lengths_;
  std::vector<int32_t> table_;
  std::vector<Bf16> kv_;  // what the device has, also if that is FP8
  std::vector<Bf16> queries_;
  cuda::DeviceBuffer<int32_t> device_starts_;
  cuda::DeviceBuffer<int32_t> device_lengths_;
  cuda::DeviceBuffer<int32_t> device_table_;
  cuda::DeviceBuffer<std::byte> device_kv_;
  cuda::DeviceBuffer<Bf16> widened_;
  cuda::DeviceBuffer<Bf16> device_queries_;
  cuda::DeviceBuffer<Bf16> device_output_;
  cuda::DeviceBuffer<std::byte> workspace_{attention::kSplitWorkspaceBytes};
};

}  // namespace stoker::testing
