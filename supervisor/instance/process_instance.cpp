#include "supervisor/instance/process_instance.h"

#include "base/finally.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/instance/devices.h"
#include "supervisor/instance/process_state.h"
#include "supervisor/process/procfs.h"
#include "supervisor/snapshot/restore.h"

namespace stoker {
namespace {

// CRIU's steps have deadlines of their own, which depend on the image's size.
constexpr Duration kNoLimit = std::chrono::hours(24);

// A restored copy gets this many times its usual time to get ready, and at least the second.
constexpr int kReadinessFactor = 4;
constexpr Duration kLeastReadiness = std::chrono::seconds(10);

template <typename T>
Task<> store_result(Task<T> task, T& result) {
  result = co_await task;
}

Task<> notify_after(Task<> step, Condition& condition) {
  const Finally notify([&condition] { condition.notify_all(); });
  co_await step;
}

}  // namespace

ProcessInstance::ProcessInstance(WorkerContext& context, Role initial_role, std::shared_ptr<Placement> placement)
    : Instance(initial_role), context_(context), placement_(std::move(placement)) {}

Launch ProcessInstance::with_worker_channel(Launch launch) {
  static_assert(kWorkerFd == kFirstChannelFd);
  launch.env[kWorkerFdVariable] = std::to_string(kWorkerFd);
  launch.isolated = why_no_namespaces().empty();
  launch.private_network = launch.private_network && launch.isolated;
  ++launch.channels;
  return launch;
}

Task<> ProcessInstance::start(Phases& phases) {
  return guard(spawn_and_warm(phases), context_.config.start_timeout, "get ready");
}

Task<> ProcessInstance::spawn_and_warm(Phases& phases) {
  co_await before_start();
  if (placement_->place().gpu)
    gpus_ = view_on(context_.host.driver.inventory(), uuids_of(placement_->devices), visible_gpus());
  Launch launch = with_worker_channel(prepare_launch());
  launch.user = context_.config.user;
  Task<std::unique_ptr<Sandbox>> starting = Sandbox::start(std::move(launch));
  adopt(co_await starting, false);
  phases.end("launch");
  co_await until_warm();
  if (context_.has_gpu_ranks()) watch_slab_holders();  // a spare too is of no use without one of them
  phases.end("warm_up");
}

Task<> ProcessInstance::restore(Snapshot snapshot, Phases& phases) {
  co_await guard(spawn_restored(snapshot, phases), kNoLimit, "come out of its snapshot");
}

Task<> ProcessInstance::spawn_restored(const Snapshot& snapshot, Phases& phases) {
  const bool is_spare = role != Role::kActive && role != Role::kResting;
  std::unique_ptr<Sandbox> sandbox =
      co_await restore_snapshot(context_.host.snapshots, snapshot, phases, port(), is_spare);
  gpus_ = view_of(snapshot.manifest.info);
  for (const RegionSize& region : snapshot.manifest.info.regions) region_names_.insert(region.name);
  region_names_.erase(kBaselineRegion);
  if (snapshot.manifest.info.uses_library) library_ = Library::kDetached;
  set_state(State::kSuspended);
  adopt(std::move(sandbox), true);
  try {
    gpu_pids_ = gpu_pids(snapshot, *sandbox_);
  } catch (const Error& error) {
    die(error.what());  // so that its last output is quoted
  }
}

void ProcessInstance::adopt(std::unique_ptr<Sandbox> sandbox, bool restored) {
  if (!alive()) fail("it is no longer wanted");
  UniqueFd channel = sandbox->take_channel(0);
  UniqueFd output = sandbox->take_output();
  watch(std::move(sandbox), std::move(channel), std::move(output));
  on_spawned(*sandbox_, restored);
}

void ProcessInstance::watch(std::unique_ptr<Sandbox> sandbox, UniqueFd channel, UniqueFd output) {
  sandbox_ = std::move(sandbox);
  pid_ = sandbox_->pid();
  output_.emplace(std::move(output), [this](const std::string& line) {
    context_.log->append(formatted("{} [{}] {}", format_time(WallClock::now()), pid_, line));
    on_line(line);
  });
  // A program that does not use the library may close the socket, so that alone is no death.
  link_.emplace(
      std::move(channel), [this](Frame frame) { receive(decode<FromWorker>(std::move(frame))); },
      [this](const std::string& reason) {
        if (!reason.empty()) die(reason);
      });
  stop_watch_ = Job(watch_for_stop());
  end_watch_ = Job(await_end());
}

Task<> ProcessInstance::suspend(Phases& phases) {
  const Duration limit = context_.config.driver_timeout;
  co_await guard(before_suspend(), context_.config.start_timeout, "get ready for a checkpoint");
  if (library_ != Library::kUnused) co_await guard(detach(), limit, "detach its regions");
  phases.end("detach");
  set_state(State::kSuspended);
  gpu_pids_.clear();
  if (role == Role::kParked) scratch_.clear();
  if (may_have_slabs()) co_await guard(detach_slabs(), context_.config.start_timeout, "detach its slabs");
  if (baseline) phases.end("baseline");
  co_await guard(before_checkpoint(), kNoLimit, "");
  co_await guard(checkpoint_gpu_processes(), kNoLimit, "");
  if (!gpu_pids_.empty()) phases.end("driver_checkpoint");
}

// A checkpoint can take many seconds, in which a helper that was still starting may begin to use CUDA.
Task<> ProcessInstance::checkpoint_gpu_processes() {
  constexpr int kMostRounds = 3;
  for (int round = 0; round < kMostRounds; ++round) {
    std::vector<pid_t> found = co_await find_gpu_processes();
    std::erase_if(found, [this](pid_t pid) { return std::ranges::count(gpu_pids_, pid) > 0; });
    if (found.empty()) break;
    try {
      co_await context_.host.driver.checkpoint(found, context_.config.driver_timeout);
    } catch (const DriverRefused& refusal) {
      throw Declined(refusal.what());
    }
    gpu_pids_.insert(gpu_pids_.end(), found.begin(), found.end());
  }
}

Task<> ProcessInstance::resume(Phases& phases) {
  begin_repair();
  co_await until_slabs_are_created();
  co_await restore_context(phases);
  co_await take_up_work(phases);
}

Task<> ProcessInstance::restore_context(Phases& phases) {
  const Duration limit = context_.config.start_timeout;
  placement_ = context_.placement;
  std::vector<GpuPair> remap;
  if (!gpu_pids_.empty() && !gpus_.seen.empty()) {
    remap = remap_to(placement_->devices, gpus_, context_.host.driver.inventory());
  }
  co_await guard(before_resume(), limit, "find room");
  Job connecting = baseline ? Job(slabs_.connect(pids())) : Job();
  co_await guard(context_.host.driver.restore(gpu_pids_, context_.config.driver_timeout, remap), kNoLimit, "");
  gpus_ = remapped(gpus_, remap);
  if (!gpu_pids_.empty()) phases.end("driver_restore");
  if (!baseline) co_return;
  co_await guard(connecting.join(), context_.config.driver_timeout, "connect to be given its slabs");
  set_state(State::kStarting);
}

Task<> ProcessInstance::take_up_work(Phases& phases) {
  const Duration limit = context_.config.start_timeout;
  if (baseline) co_await attach_slabs(phases);
  const bool runs_canary_beside_replicas = needs_scratch() && context_.config.command->canary;
  if (library_ != Library::kUnused) co_await attach(phases, runs_canary_beside_replicas);
  set_state(State::kStarting);
  const Instant began = Clock::now();
  const Duration patience = std::max(kLeastReadiness, kReadinessFactor * context_.usual_readiness);
  co_await guard(after_resume(), std::min(limit, patience), "get ready after its restore");
  context_.usual_readiness = Clock::now() - began;
  phases.end("attach");
}

Task<Snapshot> ProcessInstance::dump(DumpRequest request) {
  if (!alive()) co_await throw_death();
  for (const std::string& name : region_names_) {
    request.info.regions.push_back({name, store_for(name).regions().at(name).bytes});
  }
  if (baseline) request.info.regions.push_back({kBaselineRegion, baseline->store->bytes()});
  request.info.uses_library = library_ != Library::kUnused;
  request.info.port = port();
  request.info.visible_gpus = gpus_.seen;
  request.info.hidden_gpus = gpus_.hidden;
  request.gpu_pids = gpu_pids_;
  set_state(State::kEnding);
  try {
    co_return co_await dump_snapshot(*sandbox_, context_.host.snapshots, std::move(request));
  } catch (const Error& error) {
    if (state() != State::kEnding || !is_alive(pid_) || is_dying(pid_)) throw;
    return_to_suspended();
    throw Declined(error.what(), error.kind());
  }
}

Task<std::string> ProcessInstance::run_canary() {
  std::string answer;
  co_await guard(store_result(canary(), answer), context_.config.stall_timeout, "answer the canary");
  co_return answer;
}

Task<std::string> ProcessInstance::why_no_checkpoint() {
  co_return placement_->place().gpu ? context_.host.driver.why_no_checkpoint() : "";
}

Task<> ProcessInstance::rest() {
  const std::string why = co_await why_no_checkpoint();
  if (!why.empty()) fail("{}", why);
  Phases unused;
  std::string refusal;
  try {
    co_return co_await suspend(unused);
  } catch (const Declined& declined) {
    refusal = declined.what();
  }
  co_await resume(unused);  // so that it can be ended in good order
  throw Error(refusal);
}

Task<> ProcessInstance::end_gracefully() {
  kill();
  co_return;
}

std::vector<std::string> ProcessInstance::visible_gpus() const {
  std::vector<std::string> uuids;
  for (const Gpu& gpu : context_.host.driver.known_gpus()) uuids.push_back(gpu.uuid);
  return uuids;
}

Task<> ProcessInstance::before_start() { co_return; }
Task<> ProcessInstance::before_suspend() { co_return; }
Task<> ProcessInstance::before_checkpoint() { co_return; }
Task<> ProcessInstance::before_resume() { co_return; }
Task<> ProcessInstance::after_resume() { co_return; }

Task<> ProcessInstance::guard(Task<> step, Duration limit, std::string what) {
  {
    Job job(notify_after(std::move(step), changed_));
    const auto over = [this, &job] { return !alive() || !job.running(); };
    const bool in_time = co_await changed_.until(over, after(limit));
    const std::string holdup = holdup_.empty() ? "" : formatted(" ({})", std::exchange(holdup_, {}));
    if (!in_time) die(formatted("it did not {} within {}{}", what, format_duration(limit), holdup));
    try {
      if (!job.running()) co_await job.join();
    } catch (const Error&) {
      if (alive() && pid_ != 0 && is_dying(pid_)) die("");
      if (alive()) throw;  // otherwise its death is the better explanation
    }
  }
  if (!alive()) co_await throw_death();
}

Task<> ProcessInstance::throw_death() {
  if (fault_) {
    const bool bad_input = fault_->kind == Fault::Kind::kBadInput;
    throw Error(fault_->message, bad_input ? Error::Kind::kBadInput : Error::Kind::kFailed);
  }
  co_await until(State::kExited, after(std::chrono::seconds(2)));
  constexpr size_t kQuotedLines = 5;
  std::vector<std::string> lines = last_lines();
  lines.erase(lines.begin(), lines.end() - static_cast<ptrdiff_t>(std::min(lines.size(), kQuotedLines)));
  fail("{}{}{}", describe_death(), lines.empty() ? "" : "; its last output: ", join(lines, " | "));
}

void ProcessInstance::kill() {
  set_state(State::kEnding);
  die("it was stopped");
}

void ProcessInstance::signal(int number) {
  if (sandbox_) sandbox_->signal(number);
}

void ProcessInstance::die(std::string cause, std::optional<Fault::Kind> fault) {
  if (state() >= State::kDying) return;
  death_.noticed = Clock::now();
  death_.planned = state() == State::kEnding;
  death_.was_serving = state() == State::kReady && role == Role::kActive;
  set_state(State::kDying);
  if (sandbox_ && !death_.status) sandbox_->kill();  // the tree ends with its main process, but a dump must finish
  if (link_ && !death_.planned) {
    link_->drain();
    drain_messages();
  }
  death_.cause = fault_ ? fault_->message : std::move(cause);
  death_.fault = fault_ ? fault_->kind : fault;
  placement_->regions.abandon(this);
  context_.host.shared_regions.abandon(this);
  leave_slabs();
  on_noticed(death_);
  set_state(State::kDead);
  if (!sandbox_) set_state(State::kGone);
}

Task<> ProcessInstance::await_end() {
  death_.status = co_await sandbox_->exited();
  output_->finish();
  die("");
  on_exited(death_);
  set_state(State::kExited);
  co_await sandbox_->gone();
  on_gone();
  scratch_.clear();
  slab_user_.reset();
  set_state(State::kGone);
}

// A spare gets no requests that would show that a signal has stopped it.
Task<> ProcessInstance::watch_for_stop() {
  while (alive()) {
    co_await sleep_for(context_.config.stall_timeout);
    if (in_place() && role != Role::kActive) die_if_stopped();
  }
}

void ProcessInstance::die_if_stopped() {
  if (stopped_by_signal(pid_)) die("it was stopped by a signal");
}

std::vector<std::string> ProcessInstance::last_lines() const {
  if (!output_) return {};
  return {output_->last_lines().begin(), output_->last_lines().end()};
}

std::vector<pid_t> ProcessInstance::pids() const { return sandbox_ ? sandbox_->pids() : std::vector<pid_t>{}; }

}  // namespace stoker
