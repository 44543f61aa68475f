#include "kernels/cuda/gemm/tuner.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <tuple>
#include <vector>

#include "base/error.h"
#include "kernels/cuda/support/probes.h"
#include "kernels/cuda/support/sm_share.h"

namespace stoker::cuda {
namespace {

constexpr int kTimedRuns = 3;
// Short products are timed several at a time, since overlap with their neighbours is part of their speed.
constexpr int kMaxChain = 8;
constexpr int kRowsInChain = 2048;
// The clock drifts as the card reaches its power limit, so the best few candidates are timed again, in turns.
constexpr int kFirstRuns = 2;
constexpr size_t kFinalists = 3;
constexpr double kFinalistLag = 1.15;
constexpr int kFinalRounds = 3;
constexpr double kLeastUs = 0.5;  // what the timer resolves

// The runtime tells only which CUDA version the driver supports. Its own version ends the name of its library.
std::string driver_version() {
  Dl_info library{};
  if (dladdr(driver_function("cuInit"), &library) == 0) return "unknown";
  std::error_code ignored;
  const std::string name = std::filesystem::canonical(library.dli_fname, ignored).filename();
  return name.substr(std::min(name.find_first_of("0123456789"), name.size()));
}

}  // namespace

void route_at_random(const Projection& projection, cudaStream_t stream) {
  if (projection.shape.experts == 0) return;
  const Routing& routing = projection.routing;
  // Two random bf16 make a random float.
  fill_random(reinterpret_cast<Bf16*>(routing.logits), size_t{2} * projection.shape.rows * routing.logits_stride, 1,
              stream);
  reset(routing, stream);
  route(routing, projection.shape.rows, stream);
}

TuningKey current_tuning_key() {
  const SmShare* share = SmShare::current();
  const size_t library = LtGemm::library_version();
  return {
      .gpu = formatted("{}, {} SMs", current_gpu().name, share != nullptr ? share->all_sms() : current_gpu().sm_count),
      .driver = driver_version(),
      .cuda = formatted("{}.{}, cuBLASLt {}.{}.{}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, library / 10000,
                        library / 100 % 100, library % 100),
      .kernels = STOKER_KERNEL_BUILD};
}

Tuner::Tuner(const Projector& projector, cudaStream_t stream)
    : projector_(projector), stream_(stream), cache_filler_(2 * current_gpu().l2_bytes) {}

Method Tuner::fastest(std::span<const Projection> samples, std::span<const Method> candidates) {
  const std::span<const Projection> chain = prepare(samples);
  std::vector<Trial> trials;
  for (const Method& method : candidates) {
    if (std::optional<Trial> trial = try_out(chain, method, kFirstRuns)) trials.push_back(std::move(*trial));
  }
  std::ranges::sort(trials, {}, [](const Trial& trial) { return trial.timing.min_us; });
  std::vector<const Trial*> finalists;
  for (const Trial& trial : trials) {
    if (finalists.size() == kFinalists) break;
    if (!finalists.empty() && trial.timing.min_us > kFinalistLag * finalists.front()->timing.min_us) break;
    if (is_right(chain.front(), trial.method)) finalists.push_back(&trial);
  }
  if (finalists.empty()) {
    fail("cannot multiply {} rows by {}: none of {} methods gives the right result{}", chain.front().shape.rows,
         shape_name(chain.front().shape), candidates.size(), last_refusal_.empty() ? "" : "; " + last_refusal_);
  }
  if (finalists.size() == 1) return finalists.front()->method;
  const std::vector<Timing> timings = time_alternately(stream_, static_cast<int>(finalists.size()), kFinalRounds,
                                                       [&](int which) { finalists[which]->graph.launch(stream_); });
  return finalists[std::ranges::min_element(timings, {}, &Timing::median_us) - timings.begin()]->method;
}

std::optional<double> Tuner::time_if_right_us(std::span<const Projection> samples, const Method& method) {
  const std::span<const Projection> chain = prepare(samples);
  if (!eviction_us_) {
    const Graph graph(stream_, [&] { evict(); });
    eviction_us_ = time_on_gpu(stream_, kTimedRuns, [&] { graph.launch(stream_); }).median_us;
  }
  const std::optional<Trial> trial = try_out(chain, method, kTimedRuns);
  if (!trial || !is_right(chain.front(), method)) return std::nullopt;
  return std::max(trial->timing.median_us - *eviction_us_, kLeastUs) / static_cast<double>(chain.size());
}

// Fills the input, and returns the samples to time together.
std::span<const Projection> Tuner::prepare(std::span<const Projection> samples) {
  const Projection& first = samples.front();
  const size_t width = static_cast<size_t>(first.shape.inner) * (first.gated ? 2 : 1);
  // With the seed of a benchmark's weights, each row of the input would equal one of theirs.
  fill_random(const_cast<Bf16*>(first.input), first.input_rows() * width, 1, stream_, /*seed=*/1);
  route_at_random(first, stream_);
  last_refusal_.clear();
  return samples.first(std::min<size_t>(std::clamp(kRowsInChain / first.shape.rows, 1, kMaxChain), samples.size()));
}

std::optional<Tuner::Trial> Tuner::try_out(std::span<const Projection> chain, const Method& method, int runs) {
  try {
    // A graph keeps the cost of launching out of the times. The eviction adds the same to each. Parts that are left
    // over do not count, since in a step the next norm adds them as it goes.
    Graph graph(stream_, [&] {
      evict();
      for (const Projection& sample : chain) std::ignore = projector_.start(sample, method, stream_);
    });
    const Timing timing = time_on_gpu(stream_, runs, [&] { graph.launch(stream_); });
    return Trial{method, std::move(graph), timing};
  } catch (const Error& error) {
    // An algorithm can pass the library's check and yet not launch, as when its clusters do not fit the SMs.
    last_refusal_ = formatted("with {}, {}", format_method(method), error.what());
    if (cudaStreamSynchronize(stream_) != cudaSuccess) {
      fail("cannot multiply {} rows by {}: {}", chain.front().shape.rows, shape_name(chain.front().shape),
           last_refusal_);
    }
    cudaGetLastError();
  }
  return std::nullopt;
}

void Tuner::evict() { evict_cache({cache_filler_.data(), cache_filler_.size()}, stream_); }

bool Tuner::is_right(const Projection& sample, const Method& method) {
  const Projection product = projector_.bare_product(sample);
  const size_t halves = product.shape.finish == Finish::kStoreFloat ? 2 : 1;
  fill_random(static_cast<Bf16*>(product.output), halves * product.shape.output_rows() * output_stride(product.shape),
              1, stream_);
  check(cudaMemsetAsync(wrong_.data(), 0, wrong_.bytes(), stream_), "clear GPU memory");
  projector_.run(product, method, stream_);
  spot_check(projector_.quantized(product, stream_), wrong_.data(), stream_);
  bool wrong = true;
  copy_and_wait(&wrong, wrong_.data(), sizeof wrong);
  return !wrong;
}

}  // namespace stoker::cuda
