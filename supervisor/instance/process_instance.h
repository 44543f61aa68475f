#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "base/phases.h"
#include "ipc/worker_protocol.h"
#include "supervisor/async/job.h"
#include "supervisor/async/link.h"
#include "supervisor/instance/context.h"
#include "supervisor/instance/output_reader.h"
#include "supervisor/instance/slab_link.h"
#include "supervisor/policy/remap.h"
#include "supervisor/process/sandbox.h"
#include "supervisor/snapshot/dump.h"

namespace stoker {

// A checkpoint or a dump was refused, and has done the instance no harm: resume() makes it run again.
class Declined : public Error {
 public:
  using Error::Error;
};

// One process tree of a worker, from its start to its reaping: the steps that every kind of worker takes, with hooks
// for what differs. Each step throws an Error that says why if the instance dies or a deadline passes, and the instance
// is of no use after that, unless the Error is a Declined.
class ProcessInstance : public Instance {
 public:
  ProcessInstance(WorkerContext& context, Role role, std::shared_ptr<Placement> placement);

  // Launches the program and waits until it is warm.
  Task<> start(Phases& phases);
  // Brings back a snapshot's processes, suspended.
  Task<> restore(Snapshot snapshot, Phases& phases);
  // Detaches the regions and has the driver checkpoint the processes, which then hold no GPU memory.
  Task<> suspend(Phases& phases);
  // It comes back on the worker's placement, wherever it was before.
  Task<> resume(Phases& phases);
  // The two halves of resume(). A standby with a baseline waits between them, as it shares the replica's slabs.
  Task<> restore_context(Phases& phases);
  Task<> take_up_work(Phases& phases);
  // A standby that has passed the canary gives up its scratch regions for those of the replicas.
  Task<> leave_scratch(Phases& phases);
  // Begins to make the slabs hold the baseline, beside the other steps. take_up_work() does it at the latest.
  void begin_repair();
  // Writes a suspended instance to the store, which ends it. The regions and processes are filled in here.
  Task<Snapshot> dump(DumpRequest request);
  Task<std::string> run_canary();

  Task<> rest() override;
  Task<> end_gracefully() override;
  void kill() override;
  // Ends it as a failure if a signal has stopped its main process.
  void die_if_stopped();
  // Empty if suspend() can be expected to work and be undone.
  virtual Task<std::string> why_no_checkpoint();
  // Empty if a copy of it would work as it does.
  virtual Task<std::string> why_no_copy() { co_return ""; }
  // Whether it holds something of the host's that a second instance would need too.
  virtual Task<bool> is_exclusive() { co_return false; }
  // The paths that a watched program has used so far.
  Task<std::vector<Access>> accesses() { return sandbox_->accesses(); }

  // For an exec of the supervisor. inherit() takes the place of start().
  virtual bool can_be_serialized() const;
  virtual Json serialize(const KeepFd& keep) const;
  virtual void inherit(const Json& saved, const TakeFd& take);

  std::vector<std::string> last_lines() const override;
  std::vector<pid_t> pids() const;
  Instant created() const { return created_; }
  const Sandbox* sandbox() const { return sandbox_.get(); }
  const Placement& placement() const { return *placement_; }
  bool has_regions() const { return !region_names_.empty(); }
  bool uses_region(const std::string& name) const { return region_names_.contains(name); }
  const std::set<std::string>& region_names() const { return region_names_; }
  // The regions that it has filled itself, scratch ones too. Only the first call gives them.
  std::map<std::string, RegionHandle> take_own_regions();
  DeviceBytes slab_bytes() const { return baseline ? baseline->slab_bytes() : bytes_of(slabs_.held()); }

  std::string expected_canary;
  std::shared_ptr<const std::vector<FileStamp>> inputs;  // those that the worker itself might change; null if unknown
  std::shared_ptr<Baseline> baseline;                    // while its slabs are detached
  std::optional<uint64_t> repaired_bytes;                // by the last repair, once that has ended well
  DeviceBytes checkpoint_bytes;                          // of GPU memory in its last checkpoint; 0 if unknown

 protected:
  static Launch with_worker_channel(Launch launch);

  virtual Task<> before_start();
  virtual Launch prepare_launch() = 0;
  // The UUIDs of the GPUs that a new process would see.
  virtual std::vector<std::string> visible_gpus() const;
  // The TCP port for this copy to listen on, or 0.
  virtual uint16_t port() { return 0; }
  // It has processes: new ones, or restored and still suspended.
  virtual void on_spawned(Sandbox& sandbox, bool restored) = 0;
  virtual Task<> until_warm() = 0;
  virtual Task<> before_suspend();
  // Its regions and slabs are detached. It may throw a Declined.
  virtual Task<> before_checkpoint();
  virtual Task<> before_resume();
  virtual Task<> after_resume();
  virtual Task<std::vector<pid_t>> find_gpu_processes() = 0;
  virtual Task<std::string> canary() = 0;
  virtual void on_line(const std::string& /*line*/) {}
  // Takes in the messages that a dying instance had already sent.
  virtual void drain_messages() {}
  // The three moments of a death: it is noticed, the exit status is known, every process has been reaped.
  virtual void on_noticed(Death& /*death*/) {}
  virtual void on_exited(Death& /*death*/) {}
  virtual void on_gone() {}

  // Ends it as a failure. The first cause stands.
  void die(std::string cause, std::optional<Fault::Kind> fault = std::nullopt);
  void signal(int number);
  void relay_old_addresses() { sandbox_->relay_old_addresses(); }
  void stop_watching() { sandbox_->stop_watching(); }
  // From now on the death of a process with slabs is noticed at once, and the slabs outlive it.
  void watch_slab_holders();
  // Empty unless its processes share GPU memory in a way that a checkpoint could not bring back.
  Task<std::string> why_slabs_cannot_detach();
  // What a step is waiting for, to be said if its time runs out.
  void set_holdup(std::string holdup) { holdup_ = std::move(holdup); }
  // Runs a step until it ends, the instance dies or the time is up. `what` follows "it did not".
  Task<> guard(Task<> step, Duration limit, std::string what);

  WorkerContext& context() const { return context_; }
  bool is_checkpointed() const { return !gpu_pids_.empty(); }

  // How far the program has come with the worker library.
  enum class Library : uint8_t { kUnused, kWarmingUp, kAttached, kDetached };
  Library library() const { return library_; }

 private:
  void adopt(std::unique_ptr<Sandbox> sandbox, bool restored);
  void watch(std::unique_ptr<Sandbox> sandbox, UniqueFd channel, UniqueFd output);
  Task<> spawn_and_warm(Phases& phases);
  Task<> spawn_restored(const Snapshot& snapshot, Phases& phases);
  Task<> checkpoint_gpu_processes();
  Task<> await_end();
  Task<> watch_for_stop();
  Task<> throw_death();
  RegionStore& store_for(const std::string& region) const { return context_.host.store_for(region, *placement_); }

  // slab_steps.cpp
  bool may_have_slabs() const;
  Task<> detach_slabs();
  Task<> repair(FreeSlabs::Set used);
  Task<> until_slabs_are_created();
  void leave_slabs();
  Task<> attach_slabs(Phases& phases);
  void inherit_baseline(int store, bool on_disk, const TakeFd& take);
  Task<> share_slabs();
  void on_slab_holder_death(pid_t pid);

  // library_link.cpp: the supervisor's side of the worker library
  void receive(FromWorker message);
  void take_commit(RegionHandle region);
  Task<> grant(RegionRequest request);
  Task<> detach();
  Task<> attach(Phases& phases, bool to_scratch);
  Task<> send_regions(Phases& phases, bool to_scratch);
  Task<> until_attached();
  Task<RegionHandle> copy_to_scratch(RegionHandle region);
  bool needs_scratch() const { return context_.config.command && role != Role::kActive; }
  void hold_lifeline(UniqueFd lifeline);
  Task<> watch_lifeline(UniqueFd lifeline);

  WorkerContext& context_;
  std::shared_ptr<Placement> placement_;
  GpuView gpus_;
  Instant created_ = Clock::now();
  std::vector<pid_t> gpu_pids_;
  std::set<std::string> region_names_;
  std::set<std::string> filled_regions_;
  // A spare or a donor warms up, and runs the canary, in these and not in the writable regions of the replicas.
  std::map<std::string, RegionHandle> scratch_;
  std::string holdup_;
  Library library_ = Library::kUnused;
  std::optional<Fault> fault_;

  std::unique_ptr<Sandbox> sandbox_;
  std::optional<Link> link_;
  std::optional<OutputReader> output_;
  SlabLink slabs_{[this](pid_t pid) { on_slab_holder_death(pid); }};
  std::vector<Slab> repaired_;  // those that it is to attach; a repair creates the ones without a descriptor
  std::shared_ptr<void> slab_user_ = std::make_shared<bool>();  // until its processes have gone
  uint64_t slab_generation_ = 0;  // of the placement's regions, when it was given its slabs
  bool creating_slabs_ = false;
  std::optional<Job> repairing_;
  Job sharing_slabs_;
  JobSet grants_;
  UniqueFd lifeline_fd_;
  Job lifeline_;
  Job stop_watch_;
  Job end_watch_;
};

// Every instance of a real version is one.
inline ProcessInstance& processes_of(Instance& instance) { return static_cast<ProcessInstance&>(instance); }

}  // namespace stoker
