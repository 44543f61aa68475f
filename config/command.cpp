#include "config/command.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "config/engines.h"
#include "config/env_file.h"
#include "config/requests.h"
#include "config/values.h"

namespace stoker {
namespace {

void read_env(const Setting& table, CommandConfig& command) {
  for (const Setting& variable : table.table()) {
    if (variable.name.empty() || variable.name.find_first_of(std::string_view("=\0", 2)) != std::string::npos) {
      variable.refuse("not a variable's name");
    }
    command.env[variable.name] = variable.word();
  }
}

// `env` takes precedence, wherever it stands in the table, and a later file over an earlier one.
void read_env_files(const Setting& list, CommandConfig& command) {
  auto files = list.each([](const Setting& value) {
    return value.parsed(
        [file = value.path()](std::string_view /*as_written*/) { return parse_env_file(read_file(file)); });
  });
  for (auto file = files.rbegin(); file != files.rend(); ++file) command.env.merge(*file);
}

Readiness read_readiness(const Setting& value) {
  if (value.type != Setting::Type::kTable) return value.parsed(parse_readiness);
  check_key_names(value, {"log"});
  if (value.children.empty()) value.refuse(R"(write {log = "a part of the line"})");
  return {Readiness::Kind::kLog, value.children.front().text()};
}

void read_devices(const Setting& list, CommandConfig& command) {
  command.devices = list.each([](const Setting& index) { return index.integer({0, 255}); });
  for (const int index : command.devices) {
    if (std::ranges::count(command.devices, index) > 1) list.refuse(formatted("GPU {} is named twice", index));
  }
}

fs::path read_path(const Setting& value) { return value.path(); }
std::string read_prefix(const Setting& value) { return value.parsed(parse_path_prefix); }

constexpr Key<CommandConfig> kCommandKeys[] = {
    {"command", [](auto& value, auto& to) { to.argv = read_argv(value); }},
    {"env", read_env},
    {"env_file", read_env_files},
    {"cwd", [](auto& value, auto& to) { to.cwd = value.path(); }},
    {"ready", [](auto& value, auto& to) { to.ready = read_readiness(value); }},
    {"warmup", [](auto& value, auto& to) { to.warmup = value.each(read_request); }},
    {"canary", [](auto& value, auto& to) { to.canary = read_canary(value); }},
    {"liveness", [](auto& value, auto& to) { to.liveness = value.parsed(parse_url_path); }},
    {"liveness_interval", [](auto& value, auto& to) { to.liveness_interval = value.duration(); }},
    {"stop_signal", [](auto& value, auto& to) { to.stop_signal = value.parsed(parse_signal); }},
    {"stop_timeout", [](auto& value, auto& to) { to.stop_timeout = value.duration(Duration::zero()); }},
    {"path_prefix", [](auto& value, auto& to) { to.path_prefix = read_prefix(value); }},
    {"public_paths", [](auto& value, auto& to) { to.public_paths = value.each(read_prefix); }},
    {"retry_safe", [](auto& value, auto& to) { to.retry_safe = value.flag(); }},
    {"before_snapshot", [](auto& value, auto& to) { to.before_snapshot = value.each(read_hook); }},
    {"after_restore", [](auto& value, auto& to) { to.after_restore = value.each(read_hook); }},
    {"depends_on_files", [](auto& value, auto& to) { to.depends_on_files = value.each(read_path); }},
    {"ignore_files", [](auto& value, auto& to) { to.ignore_files = value.each(read_path); }},
    {"ignore_env",
     [](auto& value, auto& to) { to.ignore_env = value.each([](const Setting& name) { return name.text(); }); }},
    {"devices", read_devices},
    {"gpus", [](auto& value, auto& to) { to.gpus = value.integer({1, 256}); }},
    {"slabs", [](auto& value, auto& to) { to.slabs = value.flag(); }},
};

}  // namespace

Names command_key_names() {
  Names names = names_of<CommandConfig>(kCommandKeys);
  names.emplace_back("preset");
  return names;
}

void read_command(const Setting& table, WorkerConfig& worker) {
  CommandConfig& command = worker.command.emplace();
  read_keys<CommandConfig>(table, kCommandKeys, command);
  const auto has = [&table](std::string_view key) { return table.find(key) != nullptr; };
  if (has("gpus") && !command.devices.empty() && std::cmp_not_equal(command.gpus, command.devices.size()))
    table.find("gpus")->refuse(formatted("must be {}, as `devices` lists that many", command.devices.size()));
  const KnownEngine engine = has("preset") ? table.find("preset")->parsed(parse_preset) : engine_of(command.argv);
  apply_preset(engine, worker, {has("ready"), has("slabs"), has("preset"), has("public_paths"), has("retry_safe")});
  if (const Setting* interval = table.find("liveness_interval"); interval != nullptr && command.liveness.empty()) {
    interval->refuse("has no effect without `liveness`");
  }
}

bool may_be_snapshotted(const WorkerConfig& worker) {
  return worker.command && (worker.recovery.empty() || std::ranges::count(worker.recovery, Route::kSnapshot) > 0);
}

size_t gpu_count(const CommandConfig& command) {
  return command.devices.empty() ? std::max(command.gpus, 1) : command.devices.size();
}

bool sees_only_own_gpus(const CommandConfig& command) { return !command.devices.empty() && command.gpus == 0; }

bool has_ranks(const CommandConfig& command) {
  return gpu_count(command) > 1 || command.env.contains("NCCL_MULTI_RANK_GPU_ENABLE");
}

std::string why_no_checkpoint_of_ranks(const CommandConfig& command) {
  if (!has_ranks(command)) return "";
  if (!command.slabs) return "it has several ranks, which can be checkpointed only with `slabs`";
  if (command.env.contains("CUDA_VISIBLE_DEVICES"))
    return "it has several ranks, and its `env` sets CUDA_VISIBLE_DEVICES; name its GPUs in `devices` instead";
  return command.canary ? "" : "it has several ranks, and no `canary`; give it one that passes through every rank";
}

bool is_public(const CommandConfig& command, std::string_view path) {
  if (command.public_paths.empty()) return true;
  if (percent_decoded(path).find("..") != std::string::npos) return false;  // a program may resolve "/v1/../sleep"
  return std::ranges::any_of(command.public_paths,
                             [path](const std::string& prefix) { return has_path_prefix(path, prefix); });
}

}  // namespace stoker
