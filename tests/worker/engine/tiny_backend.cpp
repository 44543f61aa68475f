#include "tests/worker/engine/tiny_backend.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/error.h"
#include "tests/worker/api/byte_model.h"

namespace stoker {
namespace {

Architecture tiny_architecture() {
  Architecture architecture{.vocab = byte_model::kVocab,
                            .hidden = 64,
                            .intermediate = 64,
                            .layers = 2,
                            .heads = 2,
                            .kv_heads = 1,
                            .head_dim = 64,
                            .max_positions = byte_model::kLimits.max_context,
                            .norm_epsilon = 1e-5F};
  Rope& rope = architecture.ropes.emplace_back();
  for (int i = 0; i < 32; ++i) rope.frequencies.push_back(std::pow(0.75F, static_cast<float>(i)));
  return architecture;
}

// Large enough that every token of the context shows in the next one's log-probability.
void fill_with_seeded_weights(std::span<std::byte> bytes) {
  auto* weights = reinterpret_cast<uint16_t*>(bytes.data());
  for (size_t i = 0; i < bytes.size() / 2; ++i) {
    weights[i] = static_cast<uint16_t>(std::bit_cast<uint32_t>(sampling_uniform(i, 0, 0) - 0.5F) >> 16);
  }
}

std::shared_ptr<Mapping> new_memory(size_t bytes) { return std::make_shared<Mapping>(Mapping::anonymous(bytes)); }

}  // namespace

TinyBackend::TinyBackend(const BackendLimits& limits, const TinyBackend* other_lane)
    : limits_(limits),
      architecture_(tiny_architecture()),
      weights_(other_lane != nullptr ? other_lane->weights_ : new_memory(WeightLayout(architecture_).total_bytes)),
      kv_(other_lane != nullptr ? other_lane->kv_ : new_memory(kPages * architecture_.kv_layout().page_bytes())),
      device_(open_device("cpu", /*cpu_threads=*/1)),
      cpu_(device_->make_backend(architecture_, limits)) {
  if (other_lane == nullptr) fill_with_seeded_weights(weights());
  cpu_->warm_up({weights_->data(), kv_->data(), kPages}, kWarmUpPage, "");
}

void TinyBackend::submit(std::span<const BatchEntry> batch) {
  std::vector<Share>& shares = steps_.emplace_back();
  std::vector<int32_t>& pages = pages_in_flight_.emplace_back();
  int32_t tokens = 0;
  for (const BatchEntry& entry : batch) {
    shares.push_back({entry.position, entry.count});
    pages.insert(pages.end(), entry.pages.begin(), entry.pages.end());
    tokens += entry.count;
  }
  if (tokens > limits_.max_step_tokens || std::ssize(batch) > limits_.max_sequences ||
      steps_in_flight() > kMaxStepsInFlight) {
    fail("step {} in flight has {} tokens of {} sequences", steps_in_flight(), tokens, batch.size());
  }
  cpu_->submit(batch);
}

std::span<const Sample> TinyBackend::collect() {
  pages_in_flight_.pop_front();
  return cpu_->collect();
}

std::span<std::byte> TinyBackend::page(int32_t index) const {
  const size_t page_bytes = kv_->size() / kPages;
  return {kv_->data() + index * page_bytes, page_bytes};
}

bool TinyBackend::uses(int32_t page) const {
  return std::ranges::any_of(pages_in_flight_,
                             [page](const auto& pages) { return std::ranges::count(pages, page) > 0; });
}

}  // namespace stoker
