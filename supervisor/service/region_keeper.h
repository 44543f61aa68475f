#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "supervisor/instance/process_instance.h"
#include "supervisor/snapshot/saved_regions.h"

namespace stoker {

// Saves the regions of a command that uses the worker library with its snapshots, and loads them from there. The
// built-in engine's loader fills its regions by itself, so for that it does nothing.
//
// A snapshot must go stale when a file changes from which its regions were filled, and only the process that filled
// them has read those files. So a region is saved only if the dumped instance filled it, or if it is read-only and
// the inputs of the one that did are known. A writable one then never holds what a client wrote, either.
class RegionKeeper {
 public:
  explicit RegionKeeper(WorkerContext& context) : context_(context) {}

  struct Capture {
    std::vector<RegionImage> images;
    std::vector<std::shared_ptr<HostCopy>> copies;  // which the images' bytes are in
    std::vector<RegionHandle> read_only;            // yet to be copied
  };

  // Before a suspended instance is dumped: copies its writable regions, and adds to its `inputs` those of the others.
  // If the regions cannot be saved, it records why and gives none.
  Task<Capture> capture(ProcessInstance& instance, Inputs& inputs);
  // Copies the rest and writes all, in the background.
  void save(const Snapshot& snapshot, Capture capture);
  // Until then, a copy that is under way keeps a region's memory from being freed.
  Task<bool> until_copied() {
    return copied_.until([this] { return copying_ == 0; });
  }

  // Loads those that the snapshot needs and that are missing. Throws CorruptImage if one of its files is wrong.
  Task<> load(Snapshot snapshot, Phases& phases);
  bool has_loaded() const { return loaded_; }
  // The placement's regions are about to go.
  void reset();

 private:
  Task<Capture> try_capture(ProcessInstance& instance, Inputs& inputs);
  Task<> copy_to_host(RegionHandle region, Capture& capture);
  Task<> write(Snapshot snapshot, Capture capture);
  void report(const Error& error) const;

  WorkerContext& context_;
  std::map<std::string, Stamps> sources_;  // by read-only region, the inputs of a snapshot that has it
  bool loaded_ = false;
  int copying_ = 0;
  Condition copied_;
  JobSet writing_;
};

// The regions that a worker has without any snapshot's help. It is a value, so that another thread may use it.
class RegionsAtHand {
 public:
  explicit RegionsAtHand(const WorkerContext& context);

  // Empty unless the snapshot needs a region that is neither among these nor saved with it.
  std::string why_not_enough(const Snapshot& snapshot) const;

 private:
  bool has_loader_;
  std::set<std::string> names_;
};

}  // namespace stoker
