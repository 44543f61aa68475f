#pragma once

#include <map>
#include <memory>
#include <vector>

#include "config/config.h"
#include "supervisor/async/mutex.h"
#include "supervisor/driver/copier.h"

namespace stoker {

class ParkStore;

// Something that takes the host's RAM so that a worker can wake sooner.
class Parked {
 public:
  virtual ~Parked() = default;

  virtual uint64_t ram_bytes() const = 0;
  // Falls back to disk. After an Error it is as it was.
  virtual Task<> leave_ram() = 0;

  Instant used = Clock::now();
  bool busy = false;        // it must stay where it is
  bool disposable = false;  // it is the first to leave, and is discarded instead of being written to disk
};

// Room for a region's bytes: a memfd, which a GPU's copier may keep pinned, or a file without a name.
class HostCopy : public Parked {
 public:
  HostCopy(ParkStore& store, UniqueFd fd, bool on_disk);
  HostCopy(HostCopy&&) = delete;
  ~HostCopy() override { pin_for({}); }

  // For the copier.
  RegionHandle handle() const;
  int fd() const { return fd_.get(); }
  uint64_t bytes() const { return bytes_; }  // 0 once it has been discarded
  bool on_disk() const { return on_disk_; }
  // By those GPUs' copiers, and no others.
  void pin_for(const std::vector<std::string>& gpu_uuids);

  uint64_t ram_bytes() const override { return on_disk_ ? 0 : bytes_; }
  Task<> leave_ram() override;

  // New contents are about to be written, so a move to disk that is under way must be dropped.
  void begin_writing() {
    busy = true;
    disposable = false;
    ++writes_;
  }

 private:
  ParkStore& store_;
  UniqueFd fd_;
  uint64_t bytes_;
  bool on_disk_;
  uint64_t writes_ = 0;
  std::map<std::string, std::shared_ptr<Copier>> pinners_;
};

// Keeps what parked workers hold of the host's RAM within `park_memory`, by sending the least recently used to disk.
class ParkStore {
 public:
  ParkStore(const Config& config, fs::path folder) : config_(config), folder_(std::move(folder)) {}

  // In RAM if room can be made there, or else on disk. It is `busy` until the caller has filled it.
  Task<std::shared_ptr<HostCopy>> allocate(uint64_t bytes);
  std::shared_ptr<HostCopy> adopt(UniqueFd fd, bool on_disk);
  // Counts it for as long as it lives, and makes room for it.
  Task<> admit(std::shared_ptr<Parked> parked);

  // What allocate() would now find in RAM with nothing sent to disk, if `reserved` is to be admitted too.
  Task<uint64_t> spare_bytes(uint64_t reserved);

  bool could_hold(uint64_t bytes) const { return bytes <= budget(); }
  Copiers& copiers() { return copiers_; }

 private:
  friend class HostCopy;

  uint64_t budget() const;
  Task<bool> make_room(uint64_t bytes);
  Task<UniqueFd> make_file(uint64_t bytes) const;

  const Config& config_;
  fs::path folder_;
  Copiers copiers_;
  Mutex making_room_;
  std::vector<std::weak_ptr<Parked>> parked_;
};

}  // namespace stoker
