#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "base/mapping.h"
#include "worker/backends/device.h"

namespace stoker {

// The real CPU back end on a tiny architecture with seeded weights, and a record of what it was asked to do.
class TinyBackend : public Backend {
 public:
  static constexpr int32_t kPages = 48;

  struct Share {
    int32_t position = 0;
    int32_t count = 0;
    bool operator==(const Share&) const = default;
  };

  // With `other_lane`, it uses that one's weights and pages.
  explicit TinyBackend(const BackendLimits& limits, const TinyBackend* other_lane = nullptr);

  // Whether the oldest step counts as finished. Like every step of the CPU, it writes its pages only when collected.
  std::function<bool()> finished = [] { return true; };

  std::string warm_up(const BackendMemory& memory, int32_t scratch_page, std::string_view tuning) override {
    return cpu_->warm_up(memory, scratch_page, tuning);
  }
  void submit(std::span<const BatchEntry> batch) override;
  bool ready() override { return finished(); }
  std::span<const Sample> collect() override;
  void copy_page(int32_t from, int32_t to) override { cpu_->copy_page(from, to); }
  void synchronize() override { cpu_->synchronize(); }
  std::vector<float> logits(int sample) override { return cpu_->logits(sample); }

  std::span<std::byte> weights() const { return {weights_->data(), weights_->size()}; }
  std::span<std::byte> page(int32_t index) const;

  const std::vector<std::vector<Share>>& steps() const { return steps_; }
  size_t steps_in_flight() const { return pages_in_flight_.size(); }
  bool uses(int32_t page) const;  // in a step that has not been collected

 private:
  BackendLimits limits_;
  Architecture architecture_;
  std::shared_ptr<Mapping> weights_;
  std::shared_ptr<Mapping> kv_;
  std::unique_ptr<Device> device_;
  std::unique_ptr<Backend> cpu_;
  std::vector<std::vector<Share>> steps_;
  std::deque<std::vector<int32_t>> pages_in_flight_;
};

}  // namespace stoker
