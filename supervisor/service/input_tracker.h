#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "supervisor/instance/process_instance.h"
#include "supervisor/snapshot/inputs.h"

namespace stoker {

// Knows the inputs of one version of a command, and who has changed them. Spares from before the worker last saved its
// state are ended at once. For the built-in engine, and a command that is not watched, it does nothing.
class InputTracker {
 public:
  // `on_saved` is called when the worker has saved state, and when why_settled() changes.
  InputTracker(WorkerContext& context, std::function<void(bool snapshot_is_void)> on_saved);

  bool active() const { return saved_ != nullptr; }

  // What an instance that was started cold has used so far. Throws an Error if that cannot be told, or has changed.
  Task<Inputs> learn(ProcessInstance& instance, Reading reading);
  // For a copy of a snapshot, before it gets a request.
  Task<> adopt(ProcessInstance& instance, const Snapshot& snapshot);
  // An instance has inputs that are unknown or cannot be compared, so a restart must make a new version.
  void lose_track() { incomplete_ = true; }
  bool incomplete() const { return incomplete_; }
  void reset();

  // A change that is not the worker's saved state. One that has rewritten a file comes before any other.
  Task<std::optional<InputChange>> find_deployment();

  // For a version whose first instance is still warming up: names a file that has changed since it was read, if any.
  Task<std::string> find_change_in_warm_up();

  // Before a spare is used. It also ends those that the worker is only suspected of having outdated.
  Task<> end_outdated_spares() { return check(true); }
  // Whether the worker has saved something since this instance read it.
  Task<bool> is_outdated(const ProcessInstance& instance);
  bool saves_state() const;
  // Empty unless the worker saves its state so often that spares and snapshots are of no use.
  std::string why_settled() const;

  // For an exec of the supervisor. The instances are inherited first.
  Json serialize() const;
  void inherit(const Json& saved);

 private:
  struct SavedState;

  std::vector<fs::path> own_folders() const { return {context_.host.state.root(), context_.host.snapshots.folder()}; }
  Task<> add(ProcessInstance& instance, Stamps files, Stamps writable = nullptr);
  Task<> check(bool suspects_too);
  void note_saved(const std::string& path);
  Task<> hash_the_rest();
  Task<> keep_checking();
  Task<> watch_inherited();

  WorkerContext& context_;
  std::function<void(bool)> on_saved_;
  std::shared_ptr<SavedState> saved_;  // shared by the worker's versions
  Stamps inputs_;                      // of the version's first instance
  Stamps writable_;                    // those of them that the worker might change
  Stamps of_snapshot_;                 // likewise, of the snapshot in use
  Stamps all_of_snapshot_;
  bool incomplete_ = false;
  std::optional<uint64_t> checked_generation_;
  Job checking_;
  Job hashing_;
  Job inheriting_;
};

}  // namespace stoker
