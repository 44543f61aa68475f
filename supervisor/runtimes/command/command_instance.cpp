#include "supervisor/runtimes/command/command_instance.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "base/hash.h"
#include "base/host_memory.h"
#include "base/json.h"
#include "base/text.h"
#include "config/engines.h"
#include "supervisor/driver/hazards.h"
#include "supervisor/http/socket.h"
#include "supervisor/instance/process_state.h"
#include "supervisor/process/run_program.h"
#include "supervisor/runtimes/command/hang_watch.h"
#include "supervisor/runtimes/command/plugins.h"
#include "supervisor/runtimes/command/program_files.h"
#include "supervisor/snapshot/reseed.h"

namespace stoker {
namespace {

constexpr int kFailedProbesToKill = 3;
// Many servers log a traceback only after they have answered, and the instance is killed once its step has failed.
constexpr Duration kTimeToLogFailure = std::chrono::milliseconds(500);

bool may_be_checkpointed(const WorkerConfig& config) { return may_be_snapshotted(config) || config.parked > 0; }

bool succeeded(const HttpResponse& response) { return response.status >= 200 && response.status < 300; }

}  // namespace

CommandInstance::CommandInstance(WorkerContext& context, Role initial_role, CommandProgram& program)
    : ProcessInstance(context, initial_role, context.placement),
      program_(program),
      upstream_(std::in_place, port_.number()) {}

std::map<std::string, std::string> CommandInstance::environment() const {
  std::map<std::string, std::string> env =
      default_environment(port_.number(), context().gpu() && may_be_checkpointed(context().config));
  if (context().wanted_device().starts_with("cpu") || !command().devices.empty() ||
      context().host.driver.known_gpus().size() > 1) {
    env[kVisibleDevices] = join(program_.gpus_to_show(), ",");
  }
  for (const RankSetting& setting : program_.rank_settings()) env[setting.variable] = setting.value;
  for (const auto& [name, value] : command().env) env[name] = port_.substitute(value);
  return env;
}

std::vector<std::string> CommandInstance::visible_gpus() const {
  return command().env.contains(kVisibleDevices) ? std::vector<std::string>() : program_.gpus_to_show();
}

uint64_t CommandInstance::region_bytes() const {
  uint64_t bytes = 0;
  for (const RegionStore* store : {&context().placement->regions, &context().host.shared_regions}) {
    for (const auto& [name, region] : store->regions()) bytes += region.device == "cpu" ? 0 : region.bytes;
  }
  return bytes;
}

// What is free, plus what the regions hold: its fall over a start is what the instance itself took.
Task<DeviceBytes> CommandInstance::unclaimed_gpu_bytes() {
  DeviceBytes bytes;
  const Devices devices = context().gpu() ? context().devices() : Devices();
  for (const Place& place : devices) {
    const std::optional<uint64_t> free = co_await context().host.budget.free_bytes(place);
    bytes.each.push_back(free.value_or(0));
  }
  bytes.add(0, region_bytes());
  co_return bytes;
}

Task<> CommandInstance::before_start() {
  if (context().uses_slabs()) co_await context().instances.until_dead_are_gone();
  co_await context().placement->free_slabs.free_all();
  co_await program_.require_room(program_.gpu_bytes_);
  program_.note_cold_start();
  if (program_.gpu_bytes_.total() != 0) co_return;
  others_at_start_ = bytes_of_others();
  unclaimed_at_start_ = co_await unclaimed_gpu_bytes();
}

std::optional<uint64_t> CommandInstance::bytes_of_others() const {
  const auto is_changing = [this](const auto& other) {
    return other.get() != this && other->state() != State::kGone && !other->in_place();
  };
  if (std::ranges::any_of(context().instances.all(), is_changing)) return std::nullopt;
  return context().host.budget.bytes_beside(placement());
}

// The fall in free memory is exact unless other workers or programs came or went meanwhile. The driver's figure for the
// processes may count the regions that they created, and is missing in some containers. 0 if neither will do.
Task<DeviceBytes> CommandInstance::measure_gpu_bytes() {
  const DeviceBytes unclaimed = co_await unclaimed_gpu_bytes();
  const bool undisturbed = others_at_start_ && others_at_start_ == bytes_of_others();
  const Devices devices = placement().devices;
  DeviceBytes measured;
  for (size_t device = 0; device < devices.size(); ++device) {
    const uint64_t fall = unclaimed_at_start_[device] - std::min(unclaimed_at_start_[device], unclaimed[device]);
    const uint64_t most = co_await context().host.driver.process_bytes(devices[device].gpu_uuid(), pids());
    const uint64_t regions = placement().resident_bytes(device);
    uint64_t bytes = most > regions ? most - regions : most;
    if (undisturbed) bytes = most == 0 ? fall : std::clamp(fall, most - std::min(most, region_bytes()), most);
    measured.add(device, bytes);
  }
  co_return measured;
}

Launch CommandInstance::prepare_launch() {
  Launch launch{.env = environment(), .cwd = command().cwd};
  launch.readable = program_.files();
  launch.watched = is_watched(context().config);
  launch.copyable = may_be_snapshotted(context().config);
  launch.slabs = context().uses_slabs();
  if (launch.slabs && context().has_gpu_ranks()) launch.env[kRanksVariable] = join(uuids_of(placement().devices), ",");
  add_plugin(command(), launch.env);
  for (const std::string& argument : command().argv) launch.argv.push_back(port_.substitute(argument));
  if (command().ready.kind == Readiness::Kind::kNotify) {
    notify_name_ = formatted("stoker-notify-{:016x}", random_u64());
    notify_socket_ = bind_abstract(notify_name_);
    launch.env["NOTIFY_SOCKET"] = "@" + notify_name_;
  }
  return launch;
}

void CommandInstance::on_spawned(Sandbox& /*sandbox*/, bool restored) {
  is_copy_ = restored;
  restored_ = restored;
  begin_probing();
}

void CommandInstance::enlist() {
  stop_watching();
  relay_old_addresses();
  watch_slab_holders();
}

void CommandInstance::begin_probing() {
  if (!command().liveness.empty()) liveness_ = Job(probe_liveness());
  if (command().engine != KnownEngine::kNone) watchdog_ = Job(watch_for_hang());
}

void CommandInstance::on_line(const std::string& line) {
  const auto says_so = [](pid_t process) { return !threads_named(process, kUnfitThread).empty(); };
  if (line.starts_with(kUnfitLine) && alive() && std::ranges::any_of(pids(), says_so)) {
    die("it is unfit for slabs");
    program_.give_up_slabs(line.substr(kUnfitLine.size()));
  }
  if (command().ready.kind != Readiness::Kind::kLog || line.find(command().ready.text) == std::string::npos) return;
  logged_ready_ = true;
  changed_.notify_all();
}

Task<> CommandInstance::until_warm() {
  if (notify_socket_) co_await until_notified();
  while (command().ready.kind == Readiness::Kind::kLog && !logged_ready_) co_await changed_.wait();
  co_await until_answering();
  while (library() == Library::kWarmingUp) co_await changed_.wait();
  for (const HttpRequest& request : command().warmup) co_await call(request, "the warm-up request");
  program_.fruitless_starts_ = -1;
  if (program_.gpu_bytes_.total() == 0 && placement().place().gpu) program_.gpu_bytes_ = co_await measure_gpu_bytes();
}

Task<> CommandInstance::until_notified() {
  std::array<char, 4096> datagram{};
  while (true) {
    co_await readable(notify_socket_.get());
    const ssize_t got = ::recv(notify_socket_.get(), datagram.data(), datagram.size(), MSG_DONTWAIT);
    const auto lines = split({datagram.data(), static_cast<size_t>(std::max<ssize_t>(got, 0))}, '\n');
    if (std::ranges::find(lines, "READY=1") != lines.end()) break;
  }
  notify_socket_.reset();
}

// Looks often at first, because a restored program answers at once, and later seldom enough to cost nothing.
Task<> CommandInstance::until_answering() {
  const Readiness& ready = command().ready;
  if (ready.kind != Readiness::Kind::kTcp && ready.kind != Readiness::Kind::kHttp) co_return;
  const HttpRequest probe{.path = ready.text};
  const Instant began = Clock::now();
  while (true) {
    try {
      const Instant deadline = after(context().config.stall_timeout);
      if (ready.kind == Readiness::Kind::kTcp) {
        co_await connect_to_port(port(), deadline);
        co_return;
      }
      const HttpResponse response = co_await send_request(port(), probe, deadline);
      if (succeeded(response)) co_return;
      set_holdup(formatted("GET {} answers {}", ready.text, response.status));
    } catch (const Error& error) {
      set_holdup(formatted("{}; it must listen on ${{PORT}}", error.what()));
    }
    co_await sleep_for(std::clamp<Duration>((Clock::now() - began) / 50, std::chrono::milliseconds(2),
                                            std::chrono::milliseconds(100)));
  }
}

Task<HttpResponse> CommandInstance::call(HttpRequest request, std::string purpose) {
  std::string problem;
  try {
    HttpResponse response = co_await send_request(port(), request, kNever);
    if (succeeded(response)) co_return response;
    problem = formatted("got the status {}: {:.200}", response.status, response.body);
  } catch (const Error& error) {
    problem = formatted("failed: {}", error.what());
  }
  co_await sleep_for(kTimeToLogFailure);
  fail("{} {} {} {}", purpose, request.method, request.path, problem);
}

Task<> CommandInstance::run_hooks(const std::vector<Hook>& hooks, std::string key) {
  for (const Hook& hook : hooks) {
    if (const auto* request = std::get_if<HttpRequest>(&hook)) {
      co_await call(*request, formatted("the {} request", key));
      continue;
    }
    Argv argv = std::get<Argv>(hook);
    for (std::string& argument : argv) argument = port_.substitute(argument);
    RunOptions options{.env = environment(), .cwd = command().cwd};
    options.user = context().config.user;
    options.env["STOKER_PID"] = std::to_string(pid());
    const ProgramResult result = co_await run_program(argv, kNever, options);
    if (!result.status.ok())
      fail("the {} hook {} {}: {:.200}", key, argv[0], result.status.describe(), trim(result.errors));
  }
}

Task<std::string> CommandInstance::canary() {
  if (!command().canary) co_return "";
  const CanaryConfig& canary = *command().canary;
  if (canary.may_be_refused) {
    const HttpResponse tried = co_await send_request(port(), canary.request, kNever);
    const Json answer = Json::parse(tried.body, nullptr, false);
    if (const Json::json_pointer part(canary.pointer); answer.contains(part)) co_return to_text(answer.at(part));
    if (tried.status < 500) co_return formatted("status {}", tried.status);
  }
  const HttpResponse response = co_await call(canary.request, "the canary");
  if (canary.pointer.empty()) co_return response.body;
  const Json answer = parse_json(response.body, "the canary's answer");
  const Json::json_pointer pointer(canary.pointer);
  if (!answer.contains(pointer)) fail("the canary's answer has nothing at {}: {:.200}", canary.pointer, response.body);
  co_return to_text(answer.at(pointer));
}

uint64_t CommandInstance::usual_checkpoint_bytes(size_t device) const {
  const uint64_t all = program_.gpu_bytes_[device];
  return baseline ? all - std::min(all, context().slab_bytes[device]) : all;
}

// Its hooks may have freed memory, or its requests have taken more. The driver's figure for the processes may still
// count what they have detached, and is missing in some containers; what is in use on the whole card is a bound even
// there.
Task<uint64_t> CommandInstance::estimate_checkpoint_bytes(size_t device) {
  const Place place = placement().devices.at(device);
  const uint64_t detached = slab_bytes()[device] + placement().resident_bytes(device);
  const uint64_t reported = co_await context().host.driver.process_bytes(place.gpu_uuid(), pids());
  const std::optional<uint64_t> free = co_await context().host.budget.free_bytes(place);
  uint64_t bytes = reported == 0 ? usual_checkpoint_bytes(device) : reported;
  if (reported > detached) bytes = std::clamp(usual_checkpoint_bytes(device), reported - detached, reported);
  if (free && *free + detached < place.gpu->total_bytes)
    bytes = std::min(bytes, place.gpu->total_bytes - *free - detached);
  co_return bytes;
}

Task<> CommandInstance::before_checkpoint() {
  if (!placement().place().gpu) co_return;
  checkpoint_bytes = {};
  for (size_t device = 0; device < placement().devices.size(); ++device) {
    const uint64_t bytes = co_await estimate_checkpoint_bytes(device);
    checkpoint_bytes.add(device, bytes);
  }
  if (const uint64_t available = available_host_bytes(); checkpoint_bytes.total() > available) {
    throw Declined(formatted("its checkpoint needs {} of RAM, and {} is available",
                             format_bytes(checkpoint_bytes.total()), format_bytes(available)));
  }
}

Task<> CommandInstance::before_resume() {
  DeviceBytes needed;
  for (size_t device = 0; is_checkpointed() && device < context().devices().size(); ++device)
    needed.add(device, std::max(checkpoint_bytes[device], usual_checkpoint_bytes(device)));
  return program_.require_room(needed);
}

// A used KV cache may be larger than the host's RAM.
Task<> CommandInstance::rest() {
  const bool only_cache = command().holds_only_cache && !was_given_state_;
  if (!only_cache || !context().uses_slabs() || !restored_) co_return co_await ProcessInstance::rest();
  kill();
  fail("all that it has written since its snapshot is cache");
}

Task<> CommandInstance::before_suspend() {
  co_await run_hooks(command().before_snapshot, "before_snapshot");
  upstream_->close_connections();
}

Task<> CommandInstance::after_resume() {
  if (is_copy_) co_await reseed(pids());
  is_copy_ = false;
  co_await run_hooks(command().after_restore, "after_restore");
  co_await until_answering();
}

Task<std::vector<pid_t>> CommandInstance::find_gpu_processes() {
  if (!placement().place().gpu) co_return std::vector<pid_t>();
  co_return co_await context().host.driver.cuda_processes(pids(), context().config.driver_timeout);
}

Task<std::string> CommandInstance::why_no_checkpoint() {
  if (requests_ > 0) co_return "some of its requests have not ended";
  if (!placement().place().gpu) co_return "";
  if (const std::string& why = context().host.driver.why_no_checkpoint(); !why.empty()) co_return why;
  if (!has_ranks(command())) co_return co_await find_checkpoint_hazard(pids());
  if (const std::string why = why_no_checkpoint_of_ranks(command()); !why.empty()) co_return why;
  if (!context().uses_slabs()) co_return "it has several ranks, and has had to give up its slabs";
  if (library() != Library::kUnused) co_return "it has several ranks, and uses the worker library";
  const std::string hazard = co_await find_checkpoint_hazard(pids(), true);
  if (!hazard.empty()) co_return hazard;
  co_return co_await why_slabs_cannot_detach();
}

// A restore closes connections to the outside. HTTP clients expect that, and a hook may be there to connect again.
Task<std::string> CommandInstance::why_no_copy() {
  if (!command().after_restore.empty() || !command().before_snapshot.empty() || library() != Library::kUnused)
    co_return "";
  Task<std::vector<TcpSocket>> listing = in_thread([all = pids()] { return tcp_sockets(all); });
  const std::vector<TcpSocket> sockets = co_await listing;
  for (const TcpSocket& socket : sockets) {
    const auto is_own_end = [&socket](const TcpSocket& other) {
      return other.port == socket.peer_port || (other.listens && other.port == socket.port);
    };
    if (!socket.connected || socket.peer_port == 80 || socket.peer_port == 443) continue;
    if (std::ranges::any_of(sockets, is_own_end)) continue;
    co_return formatted(
        "it keeps a connection to port {} open, which a restore would close; add an `after_restore` hook that connects "
        "again",
        socket.peer_port);
  }
  co_return "";
}

// A lock on a part of a file is a database's, and passes.
Task<bool> CommandInstance::is_exclusive() {
  std::vector<pid_t> with_init = pids();
  if (!with_init.empty()) with_init.push_back(sandbox()->init_pid());
  return in_thread([all = std::move(with_init), own_port = port()] {
    const auto is_fixed = [own_port](const TcpSocket& socket) {
      return socket.listens && socket.port != own_port && !is_ephemeral_port(socket.port);
    };
    const auto excludes_others = [pid = all.empty() ? 0 : all.front()](const FileLock& lock) {
      std::error_code is_private;
      const bool shared = fs::equivalent(lock.path, formatted("/proc/{}/root{}", pid, lock.path), is_private);
      return lock.exclusive && (lock.whole_file || lock.start == 0) && shared;
    };
    return std::ranges::any_of(tcp_sockets(all), is_fixed) || !std::ranges::all_of(udp_ports(all), is_ephemeral_port) ||
           std::ranges::any_of(file_locks(all), excludes_others);
  });
}

Task<Forwarded> CommandInstance::forward(Exchange& exchange, Forwarding forwarding) {
  if (being_killed(pid())) {
    die("");  // the request would sit unread in its socket, and could then not be told from one that it acted on
    Forwarded untouched{Forwarded::Outcome::kUndelivered, "it was killed"};
    co_return untouched;
  }
  ++deliveries_;
  was_given_state_ = was_given_state_ || leaves_state(command().engine, exchange.path());
  const Presence counted(exchange.demand, [this](int step) {
    requests_ += step;
    if (requests_ == 0) changed_.notify_all();
  });
  forwarding.program_died = [this] { return !alive() || is_dying(pid()); };
  co_return co_await upstream_->forward(exchange, std::move(forwarding));
}

Task<> CommandInstance::withdraw(Instant deadline) {
  co_await changed_.until([this] { return requests_ == 0 || !alive(); }, deadline);
  if (requests_ == 0) upstream_->close_connections();  // those of idle WebSockets
}

Task<> CommandInstance::end_gracefully() {
  set_state(State::kEnding);
  upstream_->close_connections();
  signal(command().stop_signal);
  co_await until(State::kExited, after(command().stop_timeout));
  kill();
}

Task<> CommandInstance::probe_liveness() {
  const HttpRequest probe{.path = command().liveness};
  for (int failures = 0; alive();) {
    co_await sleep_for(command().liveness_interval);
    if (state() != State::kReady || baseline) continue;
    try {
      const HttpResponse response = co_await send_request(port(), probe, after(command().liveness_interval));
      if (!succeeded(response)) fail("it answered {}", response.status);
      failures = 0;
    } catch (const Error& error) {
      if (++failures < kFailedProbesToKill || state() != State::kReady) continue;
      die(formatted("it failed {} liveness probes in a row: {}", failures, error.what()));
    }
  }
}

Task<> CommandInstance::watch_for_hang() {
  const auto has_work = [this] { return state() == State::kReady && requests_ > 0; };
  const WatchedEngine engine{port_, context().config, has_work, [this] { return pids(); }};
  const std::string evidence = co_await until_hung(engine);
  die("it hung: with requests waiting, " + evidence);
}

Json CommandInstance::serialize(const KeepFd& keep) const {
  Json saved = ProcessInstance::serialize(keep);
  saved["port"] = port_.number();
  saved["port_claim"] = keep(port_.claim());
  return saved;
}

void CommandInstance::inherit(const Json& saved, const TakeFd& take) {
  port_ = Port(saved.at("port"), take(saved.at("port_claim")));
  upstream_.emplace(port_.number());
  ProcessInstance::inherit(saved, take);
  begin_probing();
}

}  // namespace stoker
