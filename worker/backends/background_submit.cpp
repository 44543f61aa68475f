#include "worker/backends/background_submit.h"

#include <chrono>
#include <future>
#include <utility>

#include "worker/backends/owned_batch.h"

namespace stoker {
namespace {

class BackgroundSubmit final : public Backend {
 public:
  explicit BackgroundSubmit(std::unique_ptr<Backend> backend) : backend_(std::move(backend)) {}

  std::string warm_up(const BackendMemory& memory, int32_t scratch_page, std::string_view tuning) override {
    return idle().warm_up(memory, scratch_page, tuning);
  }

  void submit(std::span<const BatchEntry> batch) override {
    submitting_ = std::async(std::launch::async, [&backend = idle(), owned = std::make_unique<OwnedBatch>(batch)] {
      backend.submit(owned->entries());
    });
  }

  bool ready() override {
    const bool busy = submitting_.valid() && submitting_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
    return !busy && idle().ready();
  }

  std::span<const Sample> collect() override { return idle().collect(); }
  void copy_page(int32_t from, int32_t to) override { idle().copy_page(from, to); }
  void synchronize() override { idle().synchronize(); }
  std::vector<float> logits(int sample) override { return idle().logits(sample); }

 private:
  Backend& idle() {
    if (submitting_.valid()) submitting_.get();
    return *backend_;
  }

  std::unique_ptr<Backend> backend_;
  std::future<void> submitting_;  // last: its destructor waits for the thread
};

}  // namespace

std::unique_ptr<Backend> submit_in_background(std::unique_ptr<Backend> backend) {
  return std::make_unique<BackgroundSubmit>(std::move(backend));
}

}  // namespace stoker
