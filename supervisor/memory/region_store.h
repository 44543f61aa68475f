#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "base/error.h"
#include "ipc/worker_protocol.h"
#include "supervisor/async/wait.h"

namespace stoker {

RegionHandle duplicate(const RegionHandle& region);

// Keeps regions alive by holding their descriptors. A region exists here only once its writer has committed it, so
// one that was half written when its writer died is never handed out.
class RegionStore {
 public:
  using Writer = const void*;

  // Waits for the region and gives a copy of its handle. If `writer` is not null and nobody is writing the region,
  // the handle has no descriptor, and the region is that writer's to commit.
  Task<RegionHandle> acquire(std::string name, Writer writer);
  void commit(RegionHandle region, Writer writer);
  // The writer has died: another may take its place.
  void abandon(Writer writer);

  // Makes acquire() throw for the regions that are missing, now and until expect().
  void fail_waiters(const Error& error);
  void expect() { failure_.reset(); }

  // Adds a region that the copier has made.
  void put(RegionHandle region);
  // Gives up the descriptor of a region that put() will bring back. Until then acquire() waits for it.
  UniqueFd drop_for_now(const std::string& name);
  bool has_or_awaits(const std::string& name) const { return regions_.contains(name) || promised_.contains(name); }
  std::set<std::string> names() const;  // of all that it has or awaits

  void clear();
  // Grows with each clear(), so that a copy of a region can be known to be out of date.
  uint64_t generation() const { return generation_; }
  const std::map<std::string, RegionHandle>& regions() const { return regions_; }

 private:
  std::map<std::string, RegionHandle> regions_;
  std::map<std::string, Writer> writers_;
  std::set<std::string> promised_;
  uint64_t generation_ = 0;
  std::optional<Error> failure_;
  Condition changed_;
};

}  // namespace stoker
