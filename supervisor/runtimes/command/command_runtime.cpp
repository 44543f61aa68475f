#include "supervisor/runtimes/command/command_runtime.h"

#include <algorithm>

#include "base/hash.h"
#include "base/json.h"
#include "base/overloaded.h"
#include "base/text.h"
#include "supervisor/instance/placement.h"
#include "supervisor/runtimes/command/command_instance.h"
#include "supervisor/runtimes/command/program_files.h"

namespace stoker {
namespace {

// A request that may be sent again is not, after this many instances have failed to answer it.
constexpr int kMostDeliveries = 3;

Json to_json(const HttpRequest& request) { return {request.method, request.path, request.body, request.headers}; }

Json to_json(const Hook& hook) {
  const Overloaded convert{[](const HttpRequest& request) { return to_json(request); },
                           [](const Argv& argv) { return Json(argv); }};
  return std::visit(convert, hook);
}

// All that is done to a program before it is dumped.
std::string digest_of_preparation(const CommandConfig& command) {
  Json steps = Json::array();
  for (const HttpRequest& request : command.warmup) steps.push_back(to_json(request));
  if (command.canary) steps.push_back({to_json(command.canary->request), command.canary->pointer});
  for (const Hook& hook : command.before_snapshot) steps.push_back(to_json(hook));
  return hash_text(to_text(steps)).hex();
}

}  // namespace

// The program sees its own GPU first, and then the others of that type, as a move between them needs.
std::vector<std::string> CommandRuntime::gpus_to_show() const {
  const std::vector<Gpu>& gpus = context_.host.driver.known_gpus();
  std::vector<std::string> uuids;
  for (const int index : command().devices) {
    if (std::cmp_greater_equal(index, gpus.size())) {
      fail_input("`devices` names GPU {}, but this host has {}", index, gpus.size());
    }
    uuids.push_back(gpus[index].uuid);
  }
  if (!uuids.empty() || !context_.gpu()) return uuids;
  uuids.push_back(context_.gpu()->uuid);
  for (const Gpu& gpu : gpus) {
    if (gpu.name == context_.gpu()->name && gpu.uuid != uuids.front()) uuids.push_back(gpu.uuid);
  }
  return uuids;
}

std::string CommandRuntime::why_no_parking() const {
  for (const auto& [name, region] : context_.site->regions.regions()) {
    // The program's own GPU is the first that it sees.
    if (region.device != "cpu" && region.device != "cuda:0") {
      return formatted("its region {} is on another GPU than its first", name);
    }
  }
  return "";
}

std::string CommandRuntime::why_no_move(const Place& target) const {
  if (!command().devices.empty()) return "its `devices` key names its GPUs";
  if (context_.gpu() && command().env.contains(kVisibleDevices)) return formatted("its `env` sets {}", kVisibleDevices);
  if (!target.same_type(context_.place())) return "a command moves only between devices of one type";
  for (const auto& [name, region] : context_.host.shared_regions.regions()) {
    const auto uses_it = [&name](const auto& instance) { return instance->uses_region(name); };
    if (region.device != "cpu" && std::ranges::any_of(crew_.all(), uses_it)) {
      return formatted("it uses the region {}, which other workers may need where it is", name);
    }
  }
  return why_no_parking();
}

std::map<std::string, std::string> default_environment(uint16_t port, bool checkpointed_on_gpu) {
  constexpr const char* kCompileThreads = "TORCHINDUCTOR_COMPILE_THREADS";
  std::map<std::string, std::string> env{{"PORT", std::to_string(port)}, {"PYTHONUNBUFFERED", "1"}};
  // PyTorch otherwise forks a compile worker for each core, and a snapshot would hold the memory of each.
  if (checkpointed_on_gpu && std::getenv(kCompileThreads) == nullptr) env[kCompileThreads] = "1";
  return env;
}

Task<> CommandRuntime::prepare() {
  co_await choose_device(true);
  if (!command().devices.empty()) {
    context_.site->place = co_await find_place(context_.host.driver, context_.host.config, gpus_to_show().front());
  }
  Task<std::vector<fs::path>> listing = in_thread([config = command()] { return program_files(config); });
  files_ = co_await listing;
}

Identity CommandRuntime::identity() const {
  Identity identity = common_identity();
  identity["command"] = to_text(Json(command().argv));
  identity["cwd"] = command().cwd;
  identity["env (hashed)"] = hash_text(to_text(Json(command().env))).hex();
  identity["warm-up (hashed)"] = digest_of_preparation(command());
  std::string names;
  for (const fs::path& file : files_) names.append(file).push_back('\0');
  identity["list of files (hashed)"] = hash_text(names).hex();
  return identity;
}

std::shared_ptr<Instance> CommandRuntime::make_instance(Instance::Role role) {
  return std::make_shared<CommandInstance>(context_, role, *this);
}

std::string CommandRuntime::why_no_regions(const SnapshotInfo& info) const {
  for (const RegionSize& region : info.regions) {
    if (!context_.host.store_for(region.name, *context_.site).has_or_awaits(region.name)) {
      return formatted("the region {} is not loaded, and only a cold start can fill it", region.name);
    }
  }
  return "";
}

Task<uint64_t> CommandRuntime::free_gpu_bytes() {
  if (!context_.gpu()) co_return 0;
  co_return co_await context_.host.driver.free_bytes(context_.gpu()->uuid);
}

Task<bool> CommandRuntime::has_room() {
  if (gpu_bytes_ == 0) co_return true;
  const uint64_t free = co_await free_gpu_bytes();
  co_return free >= gpu_bytes_;
}

// A restore that runs out of GPU memory cannot be tried again, so it is not begun without room.
Task<> CommandRuntime::require_room() {
  const bool room = co_await has_room();
  if (room) co_return;
  co_await crew_.until_dead_are_gone();
  const uint64_t free = co_await free_gpu_bytes();
  if (free >= gpu_bytes_) co_return;
  throw NoRoom(formatted("it needs {} of GPU memory, and {} has {} free", format_bytes(gpu_bytes_), context_.device(),
                         format_bytes(free)));
}

Task<std::shared_ptr<CommandInstance>> CommandRuntime::choose_instance(Instant arrived) {
  while (true) {
    std::shared_ptr<CommandInstance> idlest;
    for (const auto& each : crew_.in_place(Instance::Role::kActive)) {
      const auto instance = std::static_pointer_cast<CommandInstance>(each);
      if (!idlest || instance->requests() < idlest->requests()) idlest = instance;
    }
    if (idlest) co_return idlest;
    if (gate_.admission() == Admission::kRefuse) throw HttpError(503, gate_.refusal(), "worker_unavailable");
    co_await gate_.changed().wait(gate_.check_hold(arrived, context_.config.hold_timeout));
  }
}

Task<> CommandRuntime::serve(Exchange& exchange, Instant arrived) {
  using Outcome = Forwarded::Outcome;
  std::string target = exchange.target();
  if (has_path_prefix(exchange.path(), command().path_prefix)) target.erase(0, command().path_prefix.size());
  if (!target.starts_with('/')) target.insert(0, "/");
  if (!is_public(command(), target.substr(0, target.find('?')))) {
    throw HttpError(404, formatted("{:.200} is not among the public_paths", exchange.path()), "not_found");
  }

  for (int deliveries = 1;;) {
    const std::shared_ptr<CommandInstance> instance = co_await choose_instance(arrived);
    const Forwarded result = co_await instance->forward(exchange, target);
    if (result.outcome == Outcome::kAnswered) ++answered_;
    if (result.outcome == Outcome::kAnswered || result.outcome == Outcome::kCutShort) co_return;

    const bool again =
        result.outcome == Outcome::kUndelivered
            ? Clock::now() < arrived + context_.config.hold_timeout
            : result.outcome == Outcome::kUnanswered && command().retry_safe && ++deliveries <= kMostDeliveries;
    if (!again) {
      throw HttpError(502, formatted("{} did not answer: {}", context_.config.name, result.reason), "worker_fault");
    }
    // Its sockets can close before its death is known.
    if (instance->alive()) co_await instance->until_exited(after(std::chrono::milliseconds(5)));
  }
}

void CommandRuntime::describe(Json& status) const {
  status["command"] = command().argv;
  status["requests"]["answered"] = answered_;
}

}  // namespace stoker
