#include "config/command.h"

#include <algorithm>

#include "base/text.h"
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
};

// A wrapper script may not pass arguments on, so they are added only to vLLM's own command line.
void add_vllm_arguments(Argv& argv) {
  const auto has = [&argv](std::string_view start) {
    return std::ranges::any_of(argv, [start](const std::string& argument) { return argument.starts_with(start); });
  };
  const auto is_vllm = [](const fs::path& argument) { return argument.filename() == "vllm"; };
  if (std::ranges::none_of(argv, is_vllm) && !has("vllm.entrypoints.")) return;
  if (!has("--enable-sleep-mode") && !has("--enable_sleep_mode")) argv.emplace_back("--enable-sleep-mode");
  if (!has("--host")) argv.insert(argv.end(), {"--host", "127.0.0.1"});
  if (!has("--port")) argv.insert(argv.end(), {"--port", "${PORT}"});
}

// Level-2 sleep discards the weights and the KV cache. Waking only allocates them again, so the weights are reloaded
// in between. These endpoints exist only in development mode, and clients must not reach them.
void apply_vllm_preset(const Setting& worker, CommandConfig& command) {
  add_vllm_arguments(command.argv);
  command.env.try_emplace("VLLM_SERVER_DEV_MODE", "1");
  command.env.try_emplace("UV_USE_IO_URING", "0");  // CRIU cannot dump the ring that uvloop would open
  if (worker.find("ready") == nullptr) command.ready = {Readiness::Kind::kHttp, "/health"};
  if (command.liveness.empty()) command.liveness = "/health";
  command.progress_metrics = "vllm:";
  if (worker.find("public_paths") == nullptr) {
    command.public_paths = {"/v1",         "/health",  "/ping",     "/version", "/metrics", "/tokenize",
                            "/detokenize", "/pooling", "/classify", "/score",   "/rerank",  "/v2/rerank"};
  }
  command.before_snapshot.emplace_back(HttpRequest{"POST", "/sleep?level=2"});
  command.after_restore.insert(
      command.after_restore.begin(),
      {HttpRequest{"POST", "/wake_up?tags=weights"},
       HttpRequest{"POST", "/collective_rpc", R"({"method":"reload_weights"})"},
       HttpRequest{"POST", "/wake_up?tags=kv_cache"}, HttpRequest{"POST", "/reset_prefix_cache"}});
}

}  // namespace

Names command_key_names() {
  Names names = names_of<CommandConfig>(kCommandKeys);
  names.emplace_back("preset");
  return names;
}

CommandConfig read_command(const Setting& worker) {
  CommandConfig command;
  read_keys<CommandConfig>(worker, kCommandKeys, command);
  if (const Setting* preset = worker.find("preset")) {
    preset->parsed([](std::string_view name) { return choose(name, {"vllm"}); });
    apply_vllm_preset(worker, command);
  }
  if (const Setting* interval = worker.find("liveness_interval"); interval != nullptr && command.liveness.empty()) {
    interval->refuse("has no effect without `liveness`");
  }
  return command;
}

bool is_public(const CommandConfig& command, std::string_view path) {
  if (command.public_paths.empty()) return true;
  if (percent_decoded(path).find("..") != std::string::npos) return false;  // a program may resolve "/v1/../sleep"
  return std::ranges::any_of(command.public_paths,
                             [path](const std::string& prefix) { return has_path_prefix(path, prefix); });
}

}  // namespace stoker
