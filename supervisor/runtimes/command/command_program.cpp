#include "supervisor/runtimes/command/command_program.h"

#include <algorithm>

#include "base/hash.h"
#include "base/json.h"
#include "base/overloaded.h"
#include "base/text.h"
#include "supervisor/instance/devices.h"
#include "supervisor/process/procfs.h"
#include "supervisor/runtimes/command/command_instance.h"
#include "supervisor/runtimes/command/program_files.h"

namespace stoker {
namespace {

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
std::vector<std::string> CommandProgram::gpus_to_show() const {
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

std::string CommandProgram::why_no_move(const Place& target) const {
  if (!command().devices.empty()) return "its `devices` key names its GPUs";
  if (context_.gpu() && command().env.contains(kVisibleDevices)) return formatted("its `env` sets {}", kVisibleDevices);
  if (!target.same_type(context_.place())) return "a command moves only between devices of one type";
  for (const auto& [name, region] : context_.host.shared_regions.regions()) {
    const auto uses_it = [&name](const auto& instance) { return processes_of(*instance).uses_region(name); };
    if (region.device != "cpu" && std::ranges::any_of(context_.instances.all(), uses_it)) {
      return formatted("it uses the region {}, which other workers may need where it is", name);
    }
  }
  return "";
}

std::map<std::string, std::string> default_environment(uint16_t port, bool checkpointed_on_gpu) {
  constexpr const char* kCompileThreads = "TORCHINDUCTOR_COMPILE_THREADS";
  std::map<std::string, std::string> env{{"PORT", std::to_string(port)}, {"PYTHONUNBUFFERED", "1"}};
  // PyTorch otherwise forks a compile worker for each core, and a snapshot would hold the memory of each.
  if (checkpointed_on_gpu && std::getenv(kCompileThreads) == nullptr) env[kCompileThreads] = "1";
  return env;
}

void CommandProgram::recall_fitness_for_slabs() {
  const std::string noted = read_if_present(context_.host.state.unfit_for_slabs(context_.config.name));
  context_.unfit_for_slabs = context_.unfit_for_slabs || noted == to_text(Json(command().argv));
}

// The snapshot's identity names the slabs, so the next instance starts cold.
void CommandProgram::give_up_slabs(std::string_view call) {
  context_.unfit_for_slabs = true;
  context_.slab_bytes = 0;
  context_.host.events.record(context_.config.name, "slabs_given_up", LogLevel::kWarning,
                              formatted("it calls {}, which slabs cannot serve; starting it again without them", call));
  for (const auto& instance : context_.instances.all()) {
    if (instance->role != Instance::Role::kActive) instance->kill();
  }
  const fs::path note = context_.host.state.unfit_for_slabs(context_.config.name);
  try {
    make_private_folder(note.parent_path());
    write_file_atomically(note, to_text(Json(command().argv)));
  } catch (const Error& error) {
    log_warning("{}: {}", context_.config.name, error.what());
  }
}

Task<> CommandProgram::prepare() {
  recall_fitness_for_slabs();
  co_await choose_device(true);
  std::vector<Place> named;
  for (const std::string& uuid : command().devices.empty() ? std::vector<std::string>() : gpus_to_show())
    named.push_back(co_await find_place(context_.host.driver, context_.host.config, uuid));
  if (!named.empty()) context_.placement->devices = named;
  Task<std::vector<fs::path>> listing = in_thread([config = command()] { return program_files(config); });
  files_ = co_await listing;
}

Identity CommandProgram::identity() const {
  Identity identity = common_identity();
  identity["command"] = to_text(Json(command().argv));
  if (context_.uses_slabs()) identity["slabs"] = "on";
  if (command().repeats_inference) identity["plug-in"] = "on";
  identity["cwd"] = command().cwd;
  identity["env (hashed)"] = hash_text(to_text(Json(command().env))).hex();
  identity["warm-up (hashed)"] = digest_of_preparation(command());
  std::string names;
  for (const fs::path& file : files_) names.append(file).push_back('\0');
  for (const fs::path& file : command().ignore_files) names.append("!").append(file).push_back('\0');
  identity["named files (hashed)"] = hash_text(names).hex();
  identity.merge(inherited_variables(command()));
  return identity;
}

std::shared_ptr<ProcessInstance> CommandProgram::make_instance(Instance::Role role) {
  return std::make_shared<CommandInstance>(context_, role, *this);
}

Program::Footprint CommandProgram::footprint(const Place& /*place*/) const {
  const uint64_t regions = context_.placement->resident_bytes() + context_.placement->parked.evicted_bytes();
  return {.regions = regions, .instance = gpu_bytes_, .replicas = gpu_bytes_ * context_.config.replicas};
}

Task<uint64_t> CommandProgram::free_gpu_bytes() {
  if (!context_.gpu()) co_return 0;
  const std::optional<uint64_t> free = co_await context_.host.budget.free_bytes(context_.place());
  co_return free.value_or(0);
}

// A restore that runs out of GPU memory cannot be tried again, so it is not begun without room.
Task<> CommandProgram::require_room(uint64_t bytes) {
  if (bytes == 0) co_return;
  std::optional<uint64_t> free = co_await context_.host.budget.free_bytes(context_.place());
  if (free.value_or(bytes) >= bytes) co_return;
  co_await context_.instances.until_dead_are_gone();
  free = co_await context_.host.budget.free_bytes_soon(context_.place(), bytes);
  if (free.value_or(bytes) >= bytes) co_return;
  throw NoRoom(formatted("it needs {} of GPU memory, and {} has {} free", format_bytes(bytes), context_.device(),
                         format_bytes(*free)));
}

void CommandProgram::describe(Json& status) const { status["command"] = command().argv; }

Json CommandProgram::serialize() const { return {{"files", files_}, {"gpu_bytes", gpu_bytes_}}; }

void CommandProgram::inherit(const Json& saved) {
  saved.at("files").get_to(files_);
  gpu_bytes_ = saved.at("gpu_bytes");
  recall_fitness_for_slabs();
}

}  // namespace stoker
