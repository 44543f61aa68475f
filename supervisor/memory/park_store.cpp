#include "supervisor/memory/park_store.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "base/host_memory.h"
#include "base/log.h"

namespace stoker {
namespace {

constexpr Duration kDiskTimeout = std::chrono::seconds(60);

}  // namespace

HostCopy::HostCopy(ParkStore& store, UniqueFd fd, bool on_disk)
    : store_(store), fd_(std::move(fd)), bytes_(size_of(fd_.get())), on_disk_(on_disk) {}

RegionHandle HostCopy::handle() const { return {"parked", "cpu", bytes_, true, duplicate(fd_.get())}; }

void HostCopy::pin_for(const std::vector<std::string>& gpu_uuids) {
  auto before = std::exchange(pinners_, {});
  for (const std::string& uuid : gpu_uuids) {
    if (uuid.empty() || ram_bytes() == 0) continue;
    pinners_[uuid] = store_.copiers().of(uuid);
    if (before.erase(uuid) == 0) pinners_[uuid]->pin(fd_.get());
  }
  for (const auto& [uuid, copier] : before) copier->unpin(fd_.get());
}

Task<> HostCopy::leave_ram() {
  const uint64_t writes = writes_;
  UniqueFd file;
  if (!disposable) {
    file = co_await store_.make_file(bytes_);
    RegionHandle to{"parked", "cpu", bytes_, true, duplicate(file.get())};
    const std::vector<Span> all{{.bytes = bytes_}};
    const std::shared_ptr<Copier> copier = store_.copiers().of("");
    co_await copier->copy(handle(), std::move(to), all, kDiskTimeout);
  }
  if (writes_ != writes) co_return;
  pin_for({});
  on_disk_ = true;
  fd_ = std::move(file);
  if (!fd_) bytes_ = 0;
}

uint64_t ParkStore::budget() const {
  return config_.park_memory_bytes == Config::kHalfOfTheHost ? total_host_bytes() / 2 : config_.park_memory_bytes;
}

Task<std::shared_ptr<HostCopy>> ParkStore::allocate(uint64_t bytes) {
  const Mutex::Lock lock = co_await making_room_.lock();
  bool in_ram = could_hold(bytes);
  if (in_ram) in_ram = co_await make_room(bytes);
  UniqueFd fd;
  if (in_ram) {
    fd = make_memfd("stoker-parked", bytes);
  } else {
    fd = co_await make_file(bytes);
  }
  std::shared_ptr<HostCopy> copy = adopt(std::move(fd), !in_ram);
  copy->busy = true;
  co_return copy;
}

std::shared_ptr<HostCopy> ParkStore::adopt(UniqueFd fd, bool on_disk) {
  auto copy = std::make_shared<HostCopy>(*this, std::move(fd), on_disk);
  parked_.push_back(copy);
  return copy;
}

Task<> ParkStore::admit(std::shared_ptr<Parked> parked) {
  parked_.push_back(parked);
  const Mutex::Lock lock = co_await making_room_.lock();
  co_await make_room(0);
}

// Its margin of the host's memory is wider than make_room()'s, so that a small change cannot make the answer wrong.
Task<uint64_t> ParkStore::spare_bytes(uint64_t reserved) {
  const Mutex::Lock lock = co_await making_room_.lock();
  for (const auto& each : parked_) {
    if (const std::shared_ptr<Parked> parked = each.lock(); parked && !parked->disposable)
      reserved += parked->ram_bytes();
  }
  co_return std::min(budget() - std::min(budget(), reserved), available_host_bytes() / 4 * 3);
}

Task<bool> ParkStore::make_room(uint64_t bytes) {
  std::erase_if(parked_, [](const auto& each) { return each.expired(); });
  std::vector<std::shared_ptr<Parked>> present;
  uint64_t held = 0;
  for (const auto& each : parked_) held += present.emplace_back(each.lock())->ram_bytes();
  std::ranges::stable_sort(present, {}, [](const auto& each) { return std::pair(!each->disposable, each->used); });

  // What others leave of the host's memory is a limit too, less a margin for them to grow in.
  const uint64_t limit = std::min(budget(), held + available_host_bytes() / 8 * 7);
  for (const std::shared_ptr<Parked>& oldest : present) {
    if (held + bytes <= limit || bytes > limit) break;
    const uint64_t before = oldest->ram_bytes();
    if (oldest->busy || before == 0) continue;
    try {
      co_await oldest->leave_ram();
    } catch (const Error& error) {
      log_warning("cannot keep within park_memory: {}", error.what());
    }
    held -= before - oldest->ram_bytes();
  }
  co_return held + bytes <= limit;
}

// The space is taken now, as a mapping that meets a full disk can only end its process.
Task<UniqueFd> ParkStore::make_file(uint64_t bytes) const {
  return in_thread([folder = folder_, bytes] {
    make_private_folder(folder);
    std::string path = folder / "XXXXXX";
    UniqueFd file(::mkostemp(path.data(), O_CLOEXEC));
    if (!file) fail_errno("cannot create a file in {}", folder.string());
    ::unlink(path.c_str());
    if (const int error = ::posix_fallocate(file.get(), 0, static_cast<off_t>(bytes)); error != 0) {
      fail("cannot put {} in {}: {}", format_bytes(bytes), folder.string(), errno_text(error));
    }
    return file;
  });
}

}  // namespace stoker
