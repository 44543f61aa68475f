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

// The program sees its own GPUs first, and then the others of that type, as a move between them needs.
std::vector<std::string> CommandProgram::gpus_to_show() const {
  std::vector<std::string> uuids = uuids_of(context_.devices());
  if (uuids.empty() || sees_only_own_gpus(command())) return uuids;
  for (const Gpu& gpu : context_.host.driver.known_gpus()) {
    if (gpu.name == context_.gpu()->name && std::ranges::count(uuids, gpu.uuid) == 0) uuids.push_back(gpu.uuid);
  }
  return uuids;
}

std::vector<RankSetting> CommandProgram::rank_settings() const {
  const bool checkpointed = may_be_snapshotted(context_.config) || context_.config.parked > 0;
  return context_.has_gpu_ranks() && context_.uses_slabs() && checkpointed ? settings_for_ranks(command())
                                                                           : std::vector<RankSetting>();
}

bool CommandProgram::must_start_anew_on(const Devices& targets) const {
  const auto is_own = [this](const Place& target) { return index_of(target, context_.devices()).has_value(); };
  return sees_only_own_gpus(command()) && !std::ranges::all_of(targets, is_own);
}

std::string CommandProgram::why_no_move(const Devices& targets) const {
  if (context_.gpu() && command().env.contains(kVisibleDevices)) return formatted("its `env` sets {}", kVisibleDevices);
  if (!std::ranges::equal(targets, context_.devices(), &Place::same_type))
    return "a command moves only between devices of one type";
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
  context_.slab_bytes = {};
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

// Ranks may use the GPU in ways that the library gets wrong. So if they have never got warm, every third try is
// without.
void CommandProgram::note_cold_start() {
  constexpr int kTriesInARound = 3;
  if (fruitless_starts_ < 0 || !context_.has_gpu_ranks()) return;
  if (fruitless_starts_ == kTriesInARound) {
    fruitless_starts_ = 0;
    context_.unfit_for_slabs = false;
    recall_fitness_for_slabs();
  }
  if (!context_.uses_slabs() || ++fruitless_starts_ < kTriesInARound) return;
  context_.unfit_for_slabs = true;
  context_.host.events.record(context_.config.name, "slabs_given_up", LogLevel::kWarning,
                              "its ranks have twice failed to start with slabs; trying without them");
}

Task<> CommandProgram::prepare() {
  recall_fitness_for_slabs();
  co_await choose_device(true);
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

void CommandProgram::save(SnapshotInfo& info) const {
  const Devices& devices = context_.devices();
  info.gpu_bytes = gpu_bytes_.total();
  for (size_t device = 0; devices.size() > 1 && device < devices.size(); ++device)
    info.gpus.push_back({devices[device].gpu_uuid(), gpu_bytes_[device]});
}

void CommandProgram::adopt(const SnapshotInfo& info) {
  gpu_bytes_ = {};
  for (const GpuShare& gpu : info.gpus) gpu_bytes_.each.push_back(gpu.bytes);
  if (info.gpus.empty()) gpu_bytes_.each.push_back(info.gpu_bytes);
  fruitless_starts_ = -1;  // it has got warm before
}

Program::Footprint CommandProgram::footprint(const Place& /*place*/, size_t device) const {
  const uint64_t regions = context_.placement->resident_bytes(device) + context_.placement->evicted_bytes(device);
  return {
      .regions = regions, .instance = gpu_bytes_[device], .replicas = gpu_bytes_[device] * context_.config.replicas};
}

// A restore that runs out of GPU memory cannot be tried again, so it is not begun without room.
Task<> CommandProgram::require_room(DeviceBytes wanted) {
  const Devices devices = context_.devices();
  for (size_t device = 0; device < devices.size(); ++device) {
    const uint64_t bytes = wanted[device];
    if (bytes == 0) continue;
    std::optional<uint64_t> free = co_await context_.host.budget.free_bytes(devices[device]);
    if (free.value_or(bytes) >= bytes) continue;
    co_await context_.instances.until_dead_are_gone();
    free = co_await context_.host.budget.free_bytes_soon(devices[device], bytes);
    if (free.value_or(bytes) >= bytes) continue;
    throw NoRoom(formatted("it needs {} of GPU memory, and {} has {} free", format_bytes(bytes), devices[device].name(),
                           format_bytes(*free)));
  }
}

void CommandProgram::describe(Json& status) const {
  status["command"] = command().argv;
  for (const RankSetting& setting : rank_settings()) {
    if (!setting.switches_off.empty()) status["switched_off"].push_back(setting.switches_off);
  }
}

Json CommandProgram::serialize() const {
  return {{"files", files_}, {"gpu_bytes", gpu_bytes_.each}, {"unfit_for_slabs", context_.unfit_for_slabs}};
}

void CommandProgram::inherit(const Json& saved) {
  saved.at("files").get_to(files_);
  saved.at("gpu_bytes").get_to(gpu_bytes_.each);
  context_.unfit_for_slabs = saved.at("unfit_for_slabs");
  fruitless_starts_ = -1;
}

}  // namespace stoker
