#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "base/fd.h"

namespace stoker {

// Learns which files the processes of some isolated sandboxes write to, and sees nobody else's writes. It uses fanotify
// on the sandboxes' own mounts, so it needs nothing in the processes, and works for restored ones. Any thread may call,
// and all but the first two calls may block.
class WriteWatcher {
 public:
  // A file whose name `is_noise` does not count for wrote_in().
  explicit WriteWatcher(bool (*is_noise)(std::string_view name));

  bool has_uncollected() const;
  // Grows with each collect() that finds a write.
  uint64_t generation() const { return generation_; }

  // `pid` is any process of the sandbox.
  void watch(pid_t pid);
  void collect();
  // Records a write that is known by other means.
  void note(const std::string& file);

  // Of the writes that have been collected. A file is recognised after it has been renamed.
  bool wrote(const std::string& file) const;
  bool wrote_in(const std::string& folder) const;
  // False if some writes may have been missed.
  bool saw_all() const;

 private:
  using FileId = std::pair<dev_t, ino_t>;

  bool has(const std::set<FileId>& ids, const std::string& path) const;

  bool (*is_noise_)(std::string_view name);
  UniqueFd group_;
  std::atomic<uint64_t> generation_ = 0;
  mutable std::mutex mutex_;
  std::set<FileId> files_;
  std::set<FileId> folders_;
  bool saw_all_ = true;
};

}  // namespace stoker
