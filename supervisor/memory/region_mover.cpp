#include "supervisor/memory/region_mover.h"

#include "base/log.h"
#include "supervisor/memory/parked_regions.h"

namespace stoker {

RegionMover::RegionMover(ParkStore& store, const Place& from, const Place& to, Duration timeout)
    : store_(store),
      from_(from),
      to_(to),
      timeout_(timeout),
      copier_(store.copiers().of(to.gpu ? to.gpu_uuid() : from.gpu_uuid())),
      source_copier_(store.copiers().of(from.gpu_uuid())) {}

Task<RegionHandle> RegionMover::clone(RegionHandle region) {
  RegionHandle made{region.name, to_.gpu ? to_.name() : "cpu", region.bytes, region.writable};
  std::vector<Span> spans{{.bytes = region.bytes}};
  if (region.device == "cpu" && !to_.gpu) {  // new memory is all zero only on the host
    Task<std::vector<Extent>> looking =
        in_thread([fd = duplicate(region.fd.get()), bytes = region.bytes] { return data_extents(fd.get(), bytes); });
    const std::vector<Extent> extents = co_await looking;
    spans = pack(extents);
    for (Span& span : spans) span.to = span.from;
  }
  made.fd = co_await transfer(std::move(region), duplicate(made), spans);
  co_return made;
}

Task<> RegionMover::copy(RegionHandle from, RegionHandle to, std::vector<Span> spans) {
  co_await transfer(std::move(from), std::move(to), std::move(spans));
}

Task<UniqueFd> RegionMover::transfer(RegionHandle from, RegionHandle to, std::vector<Span> spans) {
  const bool between_gpus = from_.gpu && to_.gpu && from_.key() != to_.key();
  try {
    if (!through_host_) co_return co_await copier_->copy(duplicate(from), duplicate(to), spans, timeout_);
  } catch (const Error& error) {
    if (!between_gpus) throw;
    log_info("cannot copy from {} straight to {} ({}); going through the host", from_.name(), to_.name(), error.what());
    through_host_ = true;
  }
  co_return co_await relay(std::move(from), std::move(to), std::move(spans));
}

Task<UniqueFd> RegionMover::relay(RegionHandle from, RegionHandle to, std::vector<Span> spans) {
  std::vector<Span> out;
  std::vector<Span> in;
  uint64_t bytes = 0;
  for (const Span& span : spans) {
    out.push_back({span.from, bytes, span.bytes});
    in.push_back({bytes, span.to, span.bytes});
    bytes += span.bytes;
  }
  const std::shared_ptr<HostCopy> stage = co_await store_.allocate(bytes);
  co_await source_copier_->copy(std::move(from), stage->handle(), out, timeout_);
  co_return co_await copier_->copy(stage->handle(), std::move(to), in, timeout_);
}

}  // namespace stoker
