#pragma once

#include <cstdint>

#include "kernels/common/sampling.h"
#include "kernels/cuda/support/runtime.h"

namespace stoker::cuda {

struct SampleRequest {
  static constexpr int32_t kNone = -1;

  SamplingParams params;
  int32_t position = 0;  // of the last input token
  int32_t first_adjustment = 0;
  int32_t adjustment_count = 0;
  int32_t mask = kNone;   // which of the batch's masks applies
  int32_t given = kNone;  // a token to score, in place of choosing one
};

struct AdjustmentSlot {
  LogitAdjustment adjustment;
  float saved_logit = 0;  // for the sampler's use
};

// Every pointer is to memory that the device can address.
struct SamplingBatch {
  int rows = 0;
  float* logits = nullptr;  // [rows][stride], 16-byte aligned; adjusted in place, then put back as they were
  int stride = 0;           // a multiple of 4
  const SampleRequest* requests = nullptr;  // [rows]
  AdjustmentSlot* adjustments = nullptr;
  Sample* samples = nullptr;        // [rows], written
  int32_t* tokens = nullptr;        // [rows], written unless null: the chosen tokens alone
  const uint32_t* masks = nullptr;  // [][mask_words(vocab)]
};

// Samples as kernels/common/sampling.h defines, without sorting. Equal rows give equal bits, whatever the batch.
// Its kernels share a workspace, so they must not run on two streams at once.
class Sampler {
 public:
  // What the first kernel learns of a few thousand logits.
  struct Slice {
    float largest;
    float exp_sum;   // relative to the largest; NaN if a logit is not finite
    int32_t winner;  // if there were no adjustments or filters
    float winner_logit;
  };

  Sampler(int vocab, int max_rows);

  void sample(const SamplingBatch& batch, cudaStream_t stream) const;

 private:
  int vocab_;
  DeviceBuffer<Slice> slices_;
};

}  // namespace stoker::cuda
