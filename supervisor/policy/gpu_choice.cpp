#include "supervisor/policy/gpu_choice.h"

#include <algorithm>
#include <map>

namespace stoker {

std::vector<Gpu> choose_gpus(std::vector<GpuOffer> offers, size_t count, size_t turn) {
  if (offers.empty()) return {};
  const auto share = [](const GpuOffer& offer) { return offer.free_bytes / (offer.claims + 1); };
  std::ranges::rotate(offers, offers.begin() + static_cast<std::ptrdiff_t>(turn % offers.size()));
  std::map<std::string, std::vector<Gpu>> by_type;
  while (!offers.empty()) {
    constexpr uint64_t kSlackInAGpu = 32;
    const uint64_t most = share(std::ranges::max(offers, {}, share));
    const auto next = std::ranges::find_if(
        offers, [&](const GpuOffer& offer) { return share(offer) + offer.gpu.total_bytes / kSlackInAGpu >= most; });
    std::vector<Gpu>& chosen = by_type[next->gpu.name];
    chosen.push_back(next->gpu);
    offers.erase(next);
    if (chosen.size() < count) continue;
    std::ranges::sort(chosen, {}, &Gpu::index);
    return chosen;
  }
  return {};
}

}  // namespace stoker
