// The first kernel spreads each row over many blocks, which find the softmax's denominator and the token that would
// win without adjustments, mask or filters. For most rows the second, one block a row, only has to merge their results.
//
// Filters need no sort. Each keeps the tokens from some logit up, and a token's noise is fixed, so the winner among
// more tokens is also the winner among the kept ones if it is one of them. Top-k finds its floor by bisection. Top-p
// tests the winner, and if it falls outside draws again among the tokens above it: 1 + ln(1 / p) draws on average.

#include "kernels/cuda/sampling/sampler.h"

#include <cmath>

#include "kernels/cuda/support/device_math.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::cuda {
namespace {

using Slice = Sampler::Slice;

constexpr int kSliceThreads = 256;
constexpr int kRowThreads = 1024;
constexpr int kThreadLogits = 16;  // what a thread loads at a time
constexpr int kSliceLogits = kSliceThreads * kThreadLogits;
// The noise lies between -2.82 and 16.64, so a token that is this far behind the likeliest cannot win.
constexpr float kNoiseRange = 19.5F;

// Ranks are ordered by score, and then by the lower token. All are above 0.
using Rank = unsigned long long;
__device__ Rank rank_of(float score, int32_t token) {
  return Rank{to_key(score)} << 32 | ~static_cast<uint32_t>(token);
}
__device__ int32_t token_of(Rank rank) { return ~static_cast<uint32_t>(rank); }

// Scores are relative to the largest logit, so that a tiny temperature does not make them overflow.
struct Scorer {
  SampleRequest request;
  float largest;

  __device__ float scaled(float logit) const {
    return logit == largest ? 0 : (logit - largest) / request.params.temperature;
  }

  __device__ float lowest_contender() const {
    return request.params.temperature == 0 ? largest
                                           : fmaxf(largest - kNoiseRange * request.params.temperature, -INFINITY);
  }

  __device__ Rank rank(int32_t token, float logit) const {
    if (request.params.temperature == 0) return rank_of(logit, token);
    return rank_of(scaled(logit) - __logf(-logf(sampling_uniform(request.params.seed, request.position, token))),
                   token);
  }
};

// One thread's share of the next blockDim.x * kThreadLogits logits.
class Batch {
 public:
  __device__ Batch(const float* row, int start, int vocab) : start_(start), vocab_(vocab) {
    for (int i = 0; i < kThreadLogits; i += 4) {
      if (token(i) < vocab) *reinterpret_cast<float4*>(logits_ + i) = *reinterpret_cast<const float4*>(row + token(i));
    }
  }

  // Makes the logits minus infinity that the mask does not allow. For a block of kRowThreads.
  __device__ void apply(const uint32_t* mask) {
    // A thread's tokens are a whole number of words apart.
    const uint32_t first = token(0);
#pragma unroll
    for (int i = 0; i < kThreadLogits; i += 4) {
      const uint32_t bits = token(i) < vocab_ ? mask[first / 32 + i * kRowThreads / 32] >> first % 32 : 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) logits_[i + j] = bits >> j & 1 ? logits_[i + j] : -INFINITY;
    }
  }

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kThreadLogits; ++i) {
      if (token(i) < vocab_) visit(token(i), logits_[i]);
    }
  }

 private:
  __device__ int token(int i) const { return start_ + (i / 4 * blockDim.x + threadIdx.x) * 4 + i % 4; }

  alignas(16) float logits_[kThreadLogits] = {};
  int start_;
  int vocab_;
};

__global__ void __launch_bounds__(kSliceThreads) summarize_kernel(const SamplingBatch job, int vocab, Slice* slices) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
  const float* row = job.logits + int64_t{blockIdx.y} * job.stride;
  const Batch batch(row, blockIdx.x * kSliceLogits, vocab);
  Scorer scorer{job.requests[blockIdx.y], -INFINITY};
  batch.for_each([&](int32_t, float logit) { scorer.largest = fmaxf(scorer.largest, logit); });
  scorer.largest = block_reduce(scorer.largest, Max{});

  const float floor = scorer.lowest_contender();
  float exp_sum = 0;
  Rank best = 0;
  batch.for_each([&](int32_t token, float logit) {
    exp_sum += isfinite(logit) ? __expf(logit - scorer.largest) : NAN;
    if (logit >= floor) best = max(best, scorer.rank(token, logit));
  });
  exp_sum = block_reduce(exp_sum, Sum{});
  best = block_reduce(best, Max{});
  if (threadIdx.x != 0) return;
  const int32_t winner = isnan(exp_sum) ? 0 : token_of(best);
  slices[blockIdx.y * gridDim.x + blockIdx.x] = {scorer.largest, exp_sum, winner, row[winner]};
}

// A row's logits, as one block scans them. Each thread remembers the largest of its own, so a scan with a high floor
// reads little. Every thread of the block makes every call.
class Row {
 public:
  __device__ Row(const float* logits, int vocab, const uint32_t* mask = nullptr)
      : logits_(logits), mask_(mask), vocab_(vocab) {
    float largest = -INFINITY;
    scan(-INFINITY, [&](int32_t, float logit) { largest = fmaxf(largest, logit); });
    own_largest_ = largest;
    largest_ = block_reduce(largest, Max{});
  }

  __device__ float largest() const { return largest_; }

  __device__ int32_t draw(const Scorer& scorer, float floor) const {
    Rank best = 0;
    scan(fmaxf(floor, scorer.lowest_contender()),
         [&](int32_t token, float logit) { best = max(best, scorer.rank(token, logit)); });
    return token_of(block_reduce(best, Max{}));
  }

  __device__ float mass(const Scorer& scorer, float floor) const {
    float sum = 0;
    scan(floor, [&](int32_t, float logit) { sum += __expf(scorer.scaled(logit)); });
    return block_reduce(sum, Sum{});
  }

  // A floor that keeps the k largest, and any that tie with the last of them.
  __device__ float top_k_floor(int k) const {
    // The k-th largest of the threads' own largest keeps at least k, and for a small k usually just k.
    uint32_t low = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      if (__syncthreads_count(to_key(own_largest_) >= (low | bit)) >= k) low |= bit;
    }
    low = max(low, to_key(-INFINITY));
    uint32_t high = to_key(largest_) + 1;  // keeps fewer than k
    for (uint32_t trial = low; high - low > 1; trial = low + (high - low) / 2) {
      int kept = 0;
      scan(from_key(trial), [&](int32_t, float) { ++kept; });
      kept = block_reduce(kept, Sum{});
      if (kept == k) return from_key(trial);
      low = kept > k ? trial : low;
      high = kept > k ? high : trial;
    }
    return from_key(low);
  }

  // Gives thread i the token with the i-th largest logit, for each i below `count`.
  __device__ int32_t likeliest(int count) const {
    int32_t result = 0;
    Rank taken = ~Rank{0};
    Rank own = taken;
    for (int i = 0; i < count; ++i) {
      if (own == taken) {
        own = 0;
        scan(-INFINITY, [&](int32_t token, float logit) {
          if (rank_of(logit, token) < taken) own = max(own, rank_of(logit, token));
        });
      }
      taken = block_reduce(own, Max{});
      if (i == threadIdx.x) result = token_of(taken);
    }
    return result;
  }

 private:
  template <typename Visit>
  __device__ void scan(float floor, Visit visit) const {
    if (own_largest_ < floor) return;
#pragma unroll 1
    for (int start = 0; start < vocab_; start += kRowThreads * kThreadLogits) {
      Batch batch(logits_, start, vocab_);
      if (mask_ != nullptr) batch.apply(mask_);
      batch.for_each([&](int32_t token, float logit) {
        if (logit >= floor) visit(token, logit);
      });
    }
  }

  const float* logits_;
  const uint32_t* mask_;
  int vocab_;
  float own_largest_ = INFINITY;
  float largest_;
};

constexpr int32_t kUnknownToken = -1;

// `winner` is the one without filters, if it is known.
__device__ int32_t choose_filtered(const float* logits, int vocab, const SampleRequest& request, const uint32_t* mask,
                                   int32_t winner) {
  const SamplingParams& params = request.params;
  const Row row(logits, vocab, mask);
  if (row.largest() == -INFINITY) return 0;
  const Scorer scorer{request, row.largest()};
  const bool random = params.temperature != 0;
  float floor = random && params.top_k > 0 && params.top_k < vocab ? row.top_k_floor(params.top_k) : -INFINITY;
  const bool nucleus = random && params.top_p < 1;
  const float nucleus_mass = nucleus ? params.top_p * row.mass(scorer, floor) : 0;
  if (random && params.min_p > 0) {
    floor = fminf(fmaxf(floor, row.largest() + params.temperature * logf(params.min_p)), row.largest());
  }
  while (true) {
    if (winner == kUnknownToken || logits[winner] < floor) winner = row.draw(scorer, floor);
    if (!nucleus || logits[winner] == row.largest()) return winner;
    floor = from_key(to_key(logits[winner]) + 1);
    if (row.mass(scorer, floor) < nucleus_mass) return winner;
  }
}

__device__ int32_t choose_adjusted(float* logits, int vocab, const SampleRequest& request, AdjustmentSlot* slots,
                                   const uint32_t* mask, int32_t plain_winner) {
  __syncthreads();  // no thread still reads the logits as they were
  for (int i = threadIdx.x; i < request.adjustment_count; i += kRowThreads) {
    const auto [token, repetition, bias] = slots[i].adjustment;
    const float logit = slots[i].saved_logit = logits[token];
    // fmaxf() turns the NaN of an overflow plus a ban into a ban.
    logits[token] = fmaxf(__fadd_rn(logit > 0 ? logit / repetition : logit * repetition, bias), -INFINITY);
  }
  __syncthreads();
  const bool changed = request.adjustment_count > 0 || mask != nullptr;
  const int32_t winner = choose_filtered(logits, vocab, request, mask, changed ? kUnknownToken : plain_winner);
  __syncthreads();
  for (int i = threadIdx.x; i < request.adjustment_count; i += kRowThreads) {
    logits[slots[i].adjustment.token] = slots[i].saved_logit;
  }
  __syncthreads();
  return winner;
}

__device__ Slice merge(const Slice* slices, int count, const SampleRequest& request) {
  Scorer scorer{request, -INFINITY};
  for (int i = threadIdx.x; i < count; i += kRowThreads) scorer.largest = fmaxf(scorer.largest, slices[i].largest);
  scorer.largest = block_reduce(scorer.largest, Max{});
  float exp_sum = 0;
  Rank best = 0;
  for (int i = threadIdx.x; i < count; i += kRowThreads) {
    exp_sum += slices[i].exp_sum * __expf(slices[i].largest - scorer.largest);
    best = max(best, scorer.rank(slices[i].winner, slices[i].winner_logit));
  }
  return {scorer.largest, block_reduce(exp_sum, Sum{}), token_of(block_reduce(best, Max{}))};
}

__global__ void __launch_bounds__(kRowThreads) choose_kernel(const SamplingBatch job, int vocab, const Slice* slices) {
  wait_for_earlier_kernels();
  const SampleRequest& request = job.requests[blockIdx.x];
  const SamplingParams& params = request.params;
  float* logits = job.logits + int64_t{blockIdx.x} * job.stride;
  const int slice_count = ceil_div(vocab, kSliceLogits);
  const Slice whole = merge(slices + blockIdx.x * slice_count, slice_count, request);
  const bool finite = !isnan(whole.exp_sum);
  const bool filtered = params.temperature != 0 && (params.top_k > 0 || params.top_p < 1 || params.min_p > 0);

  // While a token is chosen, the registers have no room for these. A spill would need a stack, which snapshots hold.
  __shared__ float largest;
  __shared__ float log_sum;
  if (threadIdx.x == 0) {
    largest = whole.largest;
    log_sum = logf(whole.exp_sum);
  }
  __syncthreads();

  int32_t winner = finite ? whole.winner : 0;
  const uint32_t* mask = request.mask == SampleRequest::kNone ? nullptr : job.masks + request.mask * mask_words(vocab);
  if (finite && request.given != SampleRequest::kNone) {
    winner = request.given;
  } else if (finite && (filtered || request.adjustment_count > 0 || mask != nullptr)) {
    winner = choose_adjusted(logits, vocab, request, job.adjustments + request.first_adjustment, mask, winner);
  }
  const int top_count = finite ? min(params.top_logprobs, vocab) : 0;
  const int32_t likely = top_count > 0 ? Row(logits, vocab).likeliest(top_count) : 0;

  const auto with_logprob = [&](int32_t token) { return TokenLogprob{token, logits[token] - largest - log_sum}; };
  Sample& sample = job.samples[blockIdx.x];
  if (threadIdx.x < kMaxTopLogprobs) {
    sample.top[threadIdx.x] = threadIdx.x < top_count ? with_logprob(likely) : TokenLogprob{};
  }
  if (threadIdx.x == 0) {
    sample.chosen = with_logprob(winner);
    sample.top_count = top_count;
    if (job.tokens != nullptr) job.tokens[blockIdx.x] = winner;
  }
}

}  // namespace

Sampler::Sampler(int vocab, int max_rows) : vocab_(vocab), slices_(max_rows * ceil_div(vocab, kSliceLogits)) {}

void Sampler::sample(const SamplingBatch& batch, cudaStream_t stream) const {
  launch(summarize_kernel, {.grid = dim3(ceil_div(vocab_, kSliceLogits), batch.rows), .block = dim3(kSliceThreads)},
         stream, batch, vocab_, slices_.data());
  launch(choose_kernel, {.grid = dim3(batch.rows), .block = dim3(kRowThreads)}, stream, batch, vocab_, slices_.data());
}

}  // namespace stoker::cuda
