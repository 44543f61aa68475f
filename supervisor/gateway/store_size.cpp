#include "supervisor/gateway/store_size.h"

#include "base/error.h"

namespace stoker {

Task<std::optional<StoreSize::Size>> StoreSize::measure() {
  if (!measuring_.running()) measuring_ = Job(refresh());
  co_await measured_.wait(after(std::chrono::seconds(1)));
  co_return size_;
}

Task<> StoreSize::refresh() {
  Task<std::vector<Snapshot>> listing = in_thread([store = store_] { return store.list(); });
  try {
    const std::vector<Snapshot> snapshots = co_await listing;
    size_ = {.snapshots = snapshots.size()};
    for (const Snapshot& snapshot : snapshots) size_->bytes += snapshot.bytes;
  } catch (const Error&) {
    size_.reset();  // the workers report what is wrong with the store
  }
  measured_.notify_all();
}

}  // namespace stoker
