#include "worker/backends/cuda/lane.h"

#include <functional>
#include <utility>

#include "base/error.h"
#include "worker/backends/cuda/cuda_backend.h"

namespace stoker::cuda {
namespace {

// Every call runs within the share, so the back end's stream, events, graphs and grids are all the share's.
class Lane final : public Backend {
 public:
  Lane(std::unique_ptr<SmShare> share, const Architecture& architecture, const BackendLimits& limits)
      : share_(std::move(share)) {
    const SmShare::Scope scope(share_.get());
    backend_ = make_cuda_backend(architecture, limits);
  }

  ~Lane() override {
    try {
      const SmShare::Scope scope(share_.get());
      backend_.reset();
    } catch (const Error&) {
      backend_.reset();  // the context is broken, and its errors have been reported
    }
  }

  std::string warm_up(const BackendMemory& memory, int32_t scratch_page, std::string_view tuning) override {
    return within(&Backend::warm_up, memory, scratch_page, tuning);
  }
  void submit(std::span<const BatchEntry> batch) override { within(&Backend::submit, batch); }
  bool ready() override { return within(&Backend::ready); }
  std::span<const Sample> collect() override { return within(&Backend::collect); }
  void copy_page(int32_t from, int32_t to) override { within(&Backend::copy_page, from, to); }
  void synchronize() override { within(&Backend::synchronize); }
  std::vector<float> logits(int sample) override { return within(&Backend::logits, sample); }

 private:
  template <typename Result, typename... Parameters, typename... Arguments>
  Result within(Result (Backend::*call)(Parameters...), const Arguments&... arguments) {
    const SmShare::Scope scope(share_.get());
    return std::invoke(call, *backend_, arguments...);
  }

  std::unique_ptr<SmShare> share_;
  std::unique_ptr<Backend> backend_;
};

}  // namespace

std::unique_ptr<Backend> make_lane(std::unique_ptr<SmShare> share, const Architecture& architecture,
                                   const BackendLimits& limits) {
  return std::make_unique<Lane>(std::move(share), architecture, limits);
}

}  // namespace stoker::cuda
