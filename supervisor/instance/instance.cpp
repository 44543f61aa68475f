#include "supervisor/instance/instance.h"

#include "base/finally.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/snapshot/restore.h"

namespace stoker {
namespace {

// CRIU's steps have deadlines of their own, which depend on the image's size.
constexpr Duration kNoLimit = std::chrono::hours(24);

template <typename T>
Task<> store_result(Task<T> task, T& result) {
  result = co_await task;
}

Task<> notify_after(Task<> step, Condition& condition) {
  const Finally notify([&condition] { condition.notify_all(); });
  co_await step;
}

}  // namespace

Instance::Instance(WorkerContext& context, Role initial_role, std::shared_ptr<Site> site)
    : role(initial_role), context_(context), site_(std::move(site)) {}

Instance::~Instance() {
  site_->regions.abandon(this);
  context_.host.shared_regions.abandon(this);
}

Launch Instance::with_worker_channel(Launch launch) {
  static_assert(kWorkerFd == kFirstChannelFd);
  launch.env[kWorkerFdVariable] = std::to_string(kWorkerFd);
  launch.isolated = why_no_namespaces().empty();
  launch.private_network = launch.private_network && launch.isolated;
  ++launch.channels;
  return launch;
}

Task<> Instance::start(Phases& phases) {
  return guard(spawn_and_warm(phases), context_.config.start_timeout, "get ready");
}

Task<> Instance::spawn_and_warm(Phases& phases) {
  co_await before_start();
  if (site_->place.gpu) gpus_ = {site_->place.gpu_uuid(), visible_gpus()};
  Launch launch = with_worker_channel(prepare_launch());
  launch.user = context_.config.user;
  Task<std::unique_ptr<Sandbox>> starting = Sandbox::start(std::move(launch));
  adopt(co_await starting, false);
  phases.end("launch");
  co_await until_warm();
  phases.end("warm_up");
}

Task<> Instance::restore(Snapshot snapshot, Phases& phases) {
  co_await guard(spawn_restored(snapshot, phases), kNoLimit, "come out of its snapshot");
}

Task<> Instance::spawn_restored(const Snapshot& snapshot, Phases& phases) {
  std::unique_ptr<Sandbox> sandbox = co_await restore_snapshot(context_.host.snapshots, snapshot, phases, port());
  gpu_pids_ = gpu_pids(snapshot, *sandbox);
  gpus_ = {snapshot.manifest.info.gpu_uuid, snapshot.manifest.info.visible_gpus};
  for (const RegionSize& region : snapshot.manifest.info.regions) region_names_.insert(region.name);
  uses_library_ = said_warm_ = snapshot.manifest.info.uses_library;
  attached_ = !uses_library_;
  suspended_ = true;
  adopt(std::move(sandbox), true);
}

void Instance::adopt(std::unique_ptr<Sandbox> sandbox, bool restored) {
  if (!alive()) fail("it is no longer wanted");
  UniqueFd channel = sandbox->take_channel(0);
  UniqueFd output = sandbox->take_output();
  watch(std::move(sandbox), std::move(channel), std::move(output));
  on_spawned(*sandbox_, restored);
}

void Instance::watch(std::unique_ptr<Sandbox> sandbox, UniqueFd channel, UniqueFd output) {
  sandbox_ = std::move(sandbox);
  pid_ = sandbox_->pid();
  output_.emplace(std::move(output), [this](const std::string& line) {
    context_.log.append(formatted("{} [{}] {}", format_time(WallClock::now()), pid_, line));
    on_line(line);
  });
  // A program that does not use the library may close the socket, so that alone is no death.
  link_.emplace(
      std::move(channel), [this](Frame frame) { receive(decode<FromWorker>(std::move(frame))); },
      [this](const std::string& reason) {
        if (!reason.empty()) die(reason);
      });
  undertaker_ = Job(await_end());
}

Task<> Instance::suspend(Phases& phases) {
  const Duration limit = context_.config.driver_timeout;
  co_await guard(before_suspend(), context_.config.start_timeout, "get ready for a checkpoint");
  if (uses_library_) co_await guard(detach(), limit, "detach its regions");
  phases.end("detach");
  suspended_ = true;
  co_await guard(checkpoint_gpu_processes(), kNoLimit, "");
  if (!gpu_pids_.empty()) phases.end("driver_checkpoint");
}

// A checkpoint can take many seconds, in which a helper that was still starting may begin to use CUDA.
Task<> Instance::checkpoint_gpu_processes() {
  constexpr int kMostRounds = 3;
  gpu_pids_.clear();
  for (int round = 0; round < kMostRounds; ++round) {
    std::vector<pid_t> found = co_await find_gpu_processes();
    std::erase_if(found, [this](pid_t pid) { return std::ranges::count(gpu_pids_, pid) > 0; });
    if (found.empty()) break;
    gpu_pids_.insert(gpu_pids_.end(), found.begin(), found.end());
    co_await context_.host.driver.checkpoint(found, context_.config.driver_timeout);
  }
}

Task<> Instance::resume(Phases& phases) {
  const Duration limit = context_.config.start_timeout;
  site_ = context_.site;
  std::vector<GpuPair> remap;
  if (!gpu_pids_.empty() && !gpus_.seen.empty()) {
    remap = plan_remap(gpus_, context_.host.driver.known_gpus(), site_->place.gpu.value());
  }
  co_await guard(before_resume(), limit, "find room");
  co_await guard(context_.host.driver.restore(gpu_pids_, context_.config.driver_timeout, remap), kNoLimit, "");
  gpus_ = remapped(gpus_, remap);
  if (!gpu_pids_.empty()) phases.end("driver_restore");
  if (uses_library_) co_await guard(attach(phases), limit, "get its regions");
  const auto attached = [this] { return attached_; };
  bool unused = false;
  co_await guard(store_result(changed_.until(attached), unused), context_.config.driver_timeout, "attach its regions");
  suspended_ = false;
  co_await guard(after_resume(), limit, "get ready after its restore");
  phases.end("attach");
}

Task<> Instance::detach() {
  link_->send(encode<ToWorker>(Detach{}));
  while (attached_) co_await changed_.wait();
}

Task<> Instance::attach(Phases& phases) {
  Attach message;
  for (const std::string& name : region_names_) {
    message.regions.push_back(co_await store_for(name).acquire(name, nullptr));
  }
  phases.end("regions");
  link_->send(encode<ToWorker>(std::move(message)));
}

Task<Snapshot> Instance::dump(DumpRequest request) {
  if (!alive()) co_await throw_death();
  for (const std::string& name : region_names_) {
    request.info.regions.push_back({name, store_for(name).regions().at(name).bytes});
  }
  request.info.uses_library = uses_library_;
  request.info.port = port();
  request.info.visible_gpus = gpus_.seen;
  request.gpu_pids = gpu_pids_;
  expect_exit();
  co_return co_await dump_snapshot(*sandbox_, context_.host.snapshots, std::move(request));
}

Task<std::string> Instance::run_canary() {
  std::string answer;
  co_await guard(store_result(canary(), answer), context_.config.stall_timeout, "answer the canary");
  co_return answer;
}

Task<std::string> Instance::why_no_checkpoint() {
  co_return site_->place.gpu ? context_.host.driver.why_no_checkpoint() : "";
}

Task<> Instance::end_gracefully() {
  kill();
  co_return;
}

std::vector<std::string> Instance::visible_gpus() const {
  std::vector<std::string> uuids;
  for (const Gpu& gpu : context_.host.driver.known_gpus()) uuids.push_back(gpu.uuid);
  return uuids;
}

Task<> Instance::before_start() { co_return; }
Task<> Instance::before_suspend() { co_return; }
Task<> Instance::before_resume() { co_return; }
Task<> Instance::after_resume() { co_return; }

Task<> Instance::guard(Task<> step, Duration limit, std::string what) {
  {
    Job job(notify_after(std::move(step), changed_));
    const auto over = [this, &job] { return !alive() || !job.running(); };
    const bool in_time = co_await changed_.until(over, after(limit));
    const std::string holdup = holdup_.empty() ? "" : formatted(" ({})", std::exchange(holdup_, {}));
    if (!in_time) die(formatted("it did not {} within {}{}", what, format_duration(limit), holdup));
    try {
      if (!job.running()) co_await job.join();
    } catch (const Error&) {
      if (alive()) throw;  // otherwise its death is the better explanation
    }
  }
  if (!alive()) co_await throw_death();
}

Task<> Instance::throw_death() {
  if (fault_) {
    const bool bad_input = fault_->kind == Fault::Kind::kBadInput;
    throw Error(fault_->message, bad_input ? Error::Kind::kBadInput : Error::Kind::kFailed);
  }
  co_await until_exited(after(std::chrono::seconds(2)));
  constexpr size_t kQuotedLines = 5;
  std::vector<std::string> lines = last_lines();
  lines.erase(lines.begin(), lines.end() - static_cast<ptrdiff_t>(std::min(lines.size(), kQuotedLines)));
  fail("{}{}{}", describe_death(), lines.empty() ? "" : "; its last output: ", join(lines, " | "));
}

void Instance::kill() {
  if (!alive()) return;
  expect_exit();
  die("it was stopped");
}

void Instance::signal(int number) {
  if (sandbox_) sandbox_->signal(number);
}

void Instance::die(std::string cause, std::optional<Fault::Kind> fault) {
  if (std::exchange(dying_, true)) return;
  const Instant noticed = Clock::now();
  if (sandbox_ && !exited_) sandbox_->kill();  // the tree ends with its main process, but a dump must finish first
  if (link_ && !exit_expected_) {
    link_->drain();
    drain_messages();
  }
  if (fault_) {
    cause = fault_->message;
    fault = fault_->kind;
  }
  death_ = Death{.noticed = noticed, .planned = exit_expected_, .cause = std::move(cause), .fault = fault};
  gone_ = !sandbox_;
  site_->regions.abandon(this);
  context_.host.shared_regions.abandon(this);
  on_noticed(*death_);
  if (on_death) on_death();
  changed_.notify_all();
}

Task<> Instance::await_end() {
  const ExitStatus status = co_await sandbox_->exited();
  exited_ = true;
  output_->finish();
  die("");
  death_->status = status;
  on_exited(*death_);
  changed_.notify_all();
  co_await sandbox_->gone();
  gone_ = true;
  on_gone();
  changed_.notify_all();
}

Task<bool> Instance::until_exited(Instant deadline) {
  return changed_.until([this] { return gone_ || (death_ && death_->status); }, deadline);
}

Task<bool> Instance::until_gone(Instant deadline) {
  return changed_.until([this] { return gone_; }, deadline);
}

std::string Instance::describe_death() const {
  if (pid_ == 0) return death().cause;
  if (!death().cause.empty()) return formatted("pid {}: {}", pid_, death().cause);
  return formatted("pid {} {}", pid_, death().status ? death().status->describe() : "died");
}

std::vector<std::string> Instance::last_lines() const {
  if (!output_) return {};
  return {output_->last_lines().begin(), output_->last_lines().end()};
}

std::vector<pid_t> Instance::pids() const { return sandbox_ ? sandbox_->pids() : std::vector<pid_t>{}; }

}  // namespace stoker
