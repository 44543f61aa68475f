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
  void run_oldest() {
    const OwnedBatch step = std::move(waiting_.front());
    waiting_.pop_front();
    std::vector<int32_t> tokens;
    std::vector<cpu::TokenPlace> places;
    std::vector<int> sampled_rows;
    std::vector<const BatchEntry*> sampled;
    for (const BatchEntry& entry : step.entries()) {
      const std::span<const int32_t> input =
          entry.fed_from ? std::span(&last_samples_.at(*entry.fed_from).chosen.token, 1) : entry.tokens;
      for (int32_t position = entry.position; const int32_t token : input) {
        tokens.push_back(token);
        places.push_back({position++, entry.pages.data()});
      }
      if (!entry.sampling) continue;
      sampled_rows.push_back(static_cast<int>(tokens.size()) - 1);
      sampled.push_back(&entry);
    }

    last_states_ = decoder_.forward(memory_, tokens, places, sampled_rows);
    const std::span<const float> logits = decoder_.logits(memory_, last_states_);
    const size_t vocab = architecture_.vocab;
    last_samples_.resize(sampled.size());
    kernels_.pool().run(static_cast<int>(sampled.size()), [&](int i) {
      last_samples_[i] = cpu::sample(logits.subspan(i * vocab, vocab), *sampled[i]->sampling, sampled[i]->adjustments,
                                     places[sampled_rows[i]].position);
    });
    finished_.push_back(last_samples_);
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
