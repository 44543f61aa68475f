#pragma once

#include <optional>
#include <string>

#include "supervisor/instance/program.h"

namespace stoker {

// Knows which snapshot of the store is one worker's, and why it has none if so.
class SnapshotKeeper {
 public:
  SnapshotKeeper(WorkerContext& context, Program& program) : context_(context), program_(program) {}

  // The one in use if it is still good, else the newest that is. If there is none, problem() says why.
  Task<std::optional<Snapshot>> find();
  // By id or prefix. Throws an Error if it cannot be restored for this worker.
  Task<Snapshot> find(std::string id);

  // Of the supervisors that share a store, one at a time warms a worker up. The turn lasts as long as this does.
  struct WarmUp {
    UniqueFd lock;
    bool waited = false;
  };
  // Ends with a find(). One that holds the turn for longer than a start may take is not waited for.
  Task<WarmUp> take_turn_to_warm_up();

  // `origin` is kUser for `snapshot create`: Stoker never removes such a snapshot by default.
  Task<Snapshot> write(ProcessInstance& suspended, Duration warm_up, Origin origin, Inputs inputs);
  // For a snapshot that find() or write() gave. It counts as in use until another does, or this keeper goes.
  void use(const Snapshot& snapshot);
  void forget(std::string why = {});
  // Null if it has none. Throws a bad-input Error if that is damaged.
  Task<std::shared_ptr<Baseline>> baseline_of(Snapshot snapshot);
  // Gives back the baseline's RAM. The next restore reads the snapshot's file.
  void release_baseline();
  // Removes, in the background, the worker's snapshots that are superseded, or else those beyond `keep_snapshots`.
  void prune();
  // Sets it aside for this host if it failed for a reason that will not pass, or has now failed several times in a row.
  Task<> note_failure(Snapshot snapshot, std::string reason, bool for_good);

  const std::string& id() const { return id_; }  // empty if none is known to be good
  uint64_t bytes() const { return id_.empty() ? 0 : bytes_; }
  const Baseline* baseline() const { return baseline_.get(); }  // null unless one is at hand
  const std::string& problem() const { return problem_; }

 private:
  Task<> save_baseline(Snapshot snapshot, RegionHandle region);

  WorkerContext& context_;
  Program& program_;
  std::string id_;
  std::shared_ptr<UniqueFd> pin_;
  std::string problem_ = "none has been taken yet";
  uint64_t bytes_ = 0;
  int failures_ = 0;
  std::string baseline_id_;  // of the snapshot
  std::shared_ptr<Baseline> baseline_;
  Job loading_baseline_;
  JobSet background_;
};

}  // namespace stoker
