#include "worker/backends/cpu/cpu_backend.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "base/error.h"
#include "kernels/cpu/sampling.h"
#include "worker/backends/check_step.h"
#include "worker/backends/cpu/cpu_decoder.h"
#include "worker/backends/owned_batch.h"

namespace stoker {
namespace {

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Architecture& architecture, const BackendLimits& limits, int threads)
      : architecture_(architecture),
        limits_(limits),
        kernels_(threads, *cpu::usable_routines().front()),
        decoder_(architecture, limits, kernels_) {}

  std::string warm_up(const BackendMemory& memory, int32_t /*scratch_page*/, std::string_view tuning) override {
    memory_ = memory;
    return std::string(tuning);  // it is for a GPU, to which the worker may return
  }

  void submit(std::span<const BatchEntry> batch) override {
    check_step(batch, architecture_, limits_, memory_.max_pages, submitted_samples_);
    submitted_samples_ = count_samples(batch);
    waiting_.emplace_back(batch);
  }

  bool ready() override { return true; }  // only collecting a step makes it run

  std::span<const Sample> collect() override {
    if (finished_.empty() && waiting_.empty()) fail("there is no step to collect");
    if (finished_.empty()) run_oldest();
    collected_ = std::move(finished_.front());
    finished_.pop_front();
    return collected_;
  }

  void copy_page(int32_t from, int32_t to) override {
    while (!waiting_.empty()) run_oldest();
    const int64_t bytes = architecture_.kv_layout().page_bytes();
    std::memmove(memory_.kv + to * bytes, memory_.kv + from * bytes, bytes);
  }

  void synchronize() override {
    while (!waiting_.empty()) run_oldest();
    decoder_.release_scratch();
  }

  std::vector<float> logits(int sample) override {
    if (sample < 0 || sample >= std::ssize(last_samples_)) fail("the last step has no sample {}", sample);
    const size_t hidden = architecture_.hidden;
    const std::span<const float> row =
        decoder_.logits(memory_, std::span(last_states_).subspan(sample * hidden, hidden));
    return {row.begin(), row.end()};
  }

 private:
  // A row whose logits are wanted.
  struct Output {
    const BatchEntry* entry = nullptr;
    int row = 0;
    std::optional<int32_t> given;  // the token to score; without one the row is sampled
    std::span<const uint32_t> mask;
  };

  void run_oldest() {
    const OwnedBatch step = std::move(waiting_.front());
    waiting_.pop_front();
    std::vector<int32_t> tokens;
    std::vector<cpu::TokenPlace> places;
    std::vector<Output> sampled;
    std::vector<Output> scored;
    for (const BatchEntry& entry : step.entries()) {
      for (auto row = static_cast<int>(tokens.size()); const int32_t token : entry.scored) {
        scored.push_back({&entry, row++, token});
      }
      const std::span<const int32_t> input =
          entry.fed_from ? std::span(&last_samples_.at(*entry.fed_from).chosen.token, 1) : entry.tokens;
      for (int32_t position = entry.position; const int32_t token : input) {
        tokens.push_back(token);
        places.push_back({position++, entry.pages.data()});
      }
      if (entry.sampling) {
        sampled.push_back(
            {&entry, static_cast<int>(tokens.size()) - 1, std::nullopt, checked_mask(entry, architecture_.vocab)});
      }
    }

    std::vector<Output> outputs = sampled;
    outputs.insert(outputs.end(), scored.begin(), scored.end());
    std::vector<int> rows(outputs.size());
    std::ranges::transform(outputs, rows.begin(), &Output::row);
    last_states_ = decoder_.forward(memory_, tokens, places, rows);
    last_samples_ = finished_.emplace_back(sample_all(outputs, places));
    last_samples_.resize(sampled.size());
    last_states_.resize(sampled.size() * architecture_.hidden);
  }

  // From last_states_, in as many rounds as the room for logits demands.
  std::vector<Sample> sample_all(std::span<const Output> outputs, std::span<const cpu::TokenPlace> places) {
    const size_t hidden = architecture_.hidden;
    const size_t vocab = architecture_.vocab;
    std::vector<Sample> samples(outputs.size());
    for (size_t first = 0; first < outputs.size(); first += limits_.max_sequences) {
      const size_t count = std::min<size_t>(limits_.max_sequences, outputs.size() - first);
      const std::span<const float> logits =
          decoder_.logits(memory_, std::span(last_states_).subspan(first * hidden, count * hidden));
      kernels_.pool().run(static_cast<int>(count), [&](int i) {
        const auto& [entry, row, given, mask] = outputs[first + i];
        const std::span<const float> own = logits.subspan(i * vocab, vocab);
        samples[first + i] = given ? cpu::score(own, *given, entry->scored_top_logprobs)
                                   : cpu::sample(own, *entry->sampling, entry->adjustments, places[row].position, mask);
      });
    }
    return samples;
  }

  Architecture architecture_;
  BackendLimits limits_;
  BackendMemory memory_;
  cpu::Kernels kernels_;
  CpuDecoder decoder_;
  int submitted_samples_ = 0;  // of the step submitted last
  std::deque<OwnedBatch> waiting_;
  std::deque<std::vector<Sample>> finished_;
  std::vector<Sample> collected_;
  std::vector<Sample> last_samples_;  // of the step that ran last
  std::vector<float> last_states_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(const Architecture& architecture, const BackendLimits& limits, int threads) {
  return std::make_unique<CpuBackend>(architecture, limits, threads);
}

}  // namespace stoker
