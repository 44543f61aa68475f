#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/phases.h"
#include "ipc/worker_protocol.h"
#include "supervisor/async/job.h"
#include "supervisor/async/link.h"
#include "supervisor/instance/context.h"
#include "supervisor/instance/inheritance.h"
#include "supervisor/instance/output_reader.h"
#include "supervisor/policy/remap.h"
#include "supervisor/process/sandbox.h"
#include "supervisor/snapshot/dump.h"

namespace stoker {

struct Death {
  Instant noticed;
  bool planned = false;              // the supervisor had no more use for the instance
  std::string cause;                 // empty if the exit status is all that is known
  std::optional<Fault::Kind> fault;  // if the instance raised it itself
  std::optional<ExitStatus> status;  // comes a little later
  size_t requests = 0;               // those that it had
};

// One process tree of a worker, from its start to its reaping: the steps that every kind of worker takes, with hooks
// for what differs. Each step throws an Error that says why if the instance dies or a deadline passes, and the instance
// is of no use after that.
class Instance {
 public:
  enum class Role : uint8_t {
    kActive,
    kStandby,
    kParked,   // a spare that the driver has checkpointed
    kDonor,    // started only to be dumped
    kLoader,   // fills the regions and exits
    kResting,  // a replica of a parked worker
  };

  Instance(WorkerContext& context, Role role, std::shared_ptr<Site> site);
  Instance(Instance&&) = delete;
  virtual ~Instance();

  // Launches the program and waits until it is warm.
  Task<> start(Phases& phases);
  // Brings back a snapshot's processes, suspended.
  Task<> restore(Snapshot snapshot, Phases& phases);
  // Detaches the regions and has the driver checkpoint the processes, which then hold no GPU memory.
  Task<> suspend(Phases& phases);
  // It comes back on the worker's site, wherever it was before.
  Task<> resume(Phases& phases);
  // Writes a suspended instance to the store, which ends it. The regions and processes are filled in here.
  Task<Snapshot> dump(DumpRequest request);
  Task<std::string> run_canary();

  // From now on requests may be given to it.
  virtual void enlist() = 0;
  // Gives it no more requests, and waits until those it has are finished or handed over.
  virtual Task<> withdraw() = 0;
  // Ends it in the way that its program expects, whatever requests it has.
  virtual Task<> end_gracefully();
  // Empty if suspend() can be expected to work and be undone.
  virtual Task<std::string> why_no_checkpoint();

  // For an exec of the supervisor. inherit() takes the place of start().
  virtual bool can_be_bequeathed() const;
  virtual Json bequeath(const KeepFd& keep) const;
  virtual void inherit(const Json& saved, const TakeFd& take);

  // Ends it at once, as planned.
  void kill();
  // These wait for the exit status, and for every process to be reaped. False if the deadline came first.
  Task<bool> until_exited(Instant deadline);
  Task<bool> until_gone(Instant deadline);

  bool alive() const { return !death_; }
  bool gone() const { return gone_; }
  bool suspended() const { return suspended_; }
  const Death& death() const { return death_.value(); }
  std::string describe_death() const;  // "pid 12 was killed by SIGKILL"
  std::vector<std::string> last_lines() const;
  pid_t pid() const { return pid_; }  // 0 until it has a process
  std::vector<pid_t> pids() const;
  Instant created() const { return created_; }
  const Sandbox* sandbox() const { return sandbox_.get(); }
  const Site& site() const { return *site_; }
  bool uses_region(const std::string& name) const { return region_names_.contains(name); }

  // The owner's notes.
  Role role;
  bool in_place = false;       // it has taken up its role, and no operation is working on it
  bool leaving = false;        // it is being withdrawn
  uint64_t resting_bytes = 0;  // of private RAM, when it became a spare or began to rest
  std::string expected_canary;
  std::function<void()> on_death;  // called from anywhere, so it must destroy nothing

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
  // Its exit from now on is no failure.
  void expect_exit() { exit_expected_ = true; }
  void signal(int number);
  // What a step is waiting for, to be said if its time runs out.
  void set_holdup(std::string holdup) { holdup_ = std::move(holdup); }
  // Runs a step until it ends, the instance dies or the time is up. `what` follows "it did not".
  Task<> guard(Task<> step, Duration limit, std::string what);

  WorkerContext& context() const { return context_; }
  Condition& changed() { return changed_; }
  bool uses_library() const { return uses_library_; }
  bool said_warm() const { return said_warm_; }

 private:
  void adopt(std::unique_ptr<Sandbox> sandbox, bool restored);
  void watch(std::unique_ptr<Sandbox> sandbox, UniqueFd channel, UniqueFd output);
  Task<> spawn_and_warm(Phases& phases);
  Task<> spawn_restored(const Snapshot& snapshot, Phases& phases);
  Task<> checkpoint_gpu_processes();
  Task<> detach();
  Task<> attach(Phases& phases);
  Task<> await_end();
  Task<> throw_death();
  RegionStore& store_for(const std::string& region) const { return context_.host.store_for(region, *site_); }

  // library_link.cpp: the supervisor's side of the worker library
  void receive(FromWorker message);
  void require_budget(const RegionHandle& region) const;
  Task<> grant(RegionRequest request);
  void hold_lifeline(UniqueFd lifeline);
  Task<> watch_lifeline(UniqueFd lifeline);

  WorkerContext& context_;
  std::shared_ptr<Site> site_;
  GpuView gpus_;
  Instant created_ = Clock::now();
  pid_t pid_ = 0;
  std::vector<pid_t> gpu_pids_;
  std::set<std::string> region_names_;
  std::string holdup_;
  bool uses_library_ = false;
  bool said_warm_ = false;
  bool attached_ = true;
  bool suspended_ = false;
  bool exit_expected_ = false;
  bool dying_ = false;
  bool exited_ = false;
  bool gone_ = false;
  std::optional<Death> death_;
  std::optional<Fault> fault_;
  Condition changed_;

  std::unique_ptr<Sandbox> sandbox_;
  std::optional<Link> link_;
  std::optional<OutputReader> output_;
  JobSet grants_;
  UniqueFd lifeline_fd_;
  Job lifeline_;
  Job undertaker_;
};

}  // namespace stoker
