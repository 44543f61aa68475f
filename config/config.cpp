#include "config/config.h"

#include <algorithm>

#include "base/text.h"
#include "config/values.h"
#include "config/worker.h"

namespace stoker {
namespace {

constexpr Range kCount{1, 1'000'000};
constexpr uint64_t kLargestBodiesBuffered = 8;

// It has to survive as a header's value.
std::string parse_api_key(std::string_view text) {
  const std::string_view key = trim(text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text);
  if (key.empty() || !std::ranges::all_of(key, [](unsigned char byte) { return byte > ' ' && byte < 0x7f; })) {
    fail_input("the key must be one word of printable ASCII");
  }
  return std::string(key);
}

std::vector<std::string> read_api_keys(const Setting& value) {
  std::vector<std::string> keys = value.each([](const Setting& key) { return key.parsed(parse_api_key); });
  if (keys.empty()) value.refuse("must hold a key; leave it out to let everyone in");
  return keys;
}

// One key a line.
std::vector<std::string> read_api_key_file(const Setting& value) {
  return value.parsed([file = value.path()](std::string_view /*as_written*/) {
    std::string text = read_file(file);
    std::ranges::replace(text, '\r', '\n');
    std::vector<std::string> keys;
    for (const std::string_view line : split(text, '\n')) {
      if (!trim(line).empty()) keys.push_back(parse_api_key(line));
    }
    if (keys.empty()) fail_input("{} holds no key", file.string());
    return keys;
  });
}

std::string read_origin(const Setting& value) { return value.parsed(parse_origin); }
Network read_network(const Setting& value) { return value.parsed(parse_network); }

bool means_json(std::string_view log_format) { return choose(log_format, {"text", "json"}) == 1; }

uint64_t read_budget(const Setting& value) { return value.bytes(kKiB); }

constexpr Key<Config> kTopKeys[] = {
    {"listen", [](auto& value, auto& to) { to.listen = value.parsed(parse_listen_address); }},
    {"api_key", [](auto& value, auto& to) { to.api_keys = read_api_keys(value); }},
    {"api_key_file", [](auto& value, auto& to) { to.api_keys = read_api_key_file(value); }},
    {"allowed_origins", [](auto& value, auto& to) { to.allowed_origins = value.each(read_origin); }},
    {"trusted_proxies", [](auto& value, auto& to) { to.trusted_proxies = value.each(read_network); }},
    {"access_log", [](auto& value, auto& to) { to.access_log = value.flag(); }},
    {"log_format", [](auto& value, auto& to) { to.json_logs = value.parsed(means_json); }},
    {"drain_timeout", [](auto& value, auto& to) { to.drain_timeout = value.duration(Duration::zero()); }},
    {"park_memory", [](auto& value, auto& to) { to.park_memory_bytes = value.bytes(0); }},
    {"cpu_devices", [](auto& value, auto& to) { to.cpu_device_bytes = value.each(read_budget); }},
    {"keep_snapshots", [](auto& value, auto& to) { to.keep_snapshots = value.integer(kCount); }},
};

constexpr Key<Limits> kLimitKeys[] = {
    {"max_body", [](auto& value, auto& to) { to.max_body_bytes = value.bytes(256); }},
    {"max_buffered", [](auto& value, auto& to) { to.max_buffered_bytes = value.bytes(kMiB); }},
    {"max_header", [](auto& value, auto& to) { to.max_header_bytes = value.bytes(256); }},
    {"max_json_depth", [](auto& value, auto& to) { to.max_json_depth = value.integer({4, 512}); }},
    {"max_connections", [](auto& value, auto& to) { to.max_connections = value.integer(kCount); }},
    {"max_queue", [](auto& value, auto& to) { to.max_queue = value.integer(kCount); }},
    {"read_timeout", [](auto& value, auto& to) { to.read_timeout = value.duration(); }},
    {"write_timeout", [](auto& value, auto& to) { to.write_timeout = value.duration(); }},
    {"idle_timeout", [](auto& value, auto& to) { to.idle_timeout = value.duration(); }},
};

Misplaced top_keys() { return {names_of<Config>(kTopKeys), "belongs at the top of the file, above the first [table]"}; }
Misplaced limit_keys() { return {names_of<Limits>(kLimitKeys), "belongs under [limits]"}; }
Misplaced worker_keys() { return {worker_key_names(), "belongs to a worker, under a heading like [workers.chat]"}; }

// A request must select one worker, so no two may answer to one name or prefix.
void check_selectors(const Setting& tables, const std::vector<WorkerConfig>& workers) {
  std::map<std::string, std::string> by_name;
  std::map<std::string, std::string> by_prefix;
  for (const WorkerConfig& worker : workers) by_name[worker.name] = worker.name;
  for (const WorkerConfig& worker : workers) {
    const auto claim = [&](auto& owners, const std::string& selector, std::string_view key) {
      const std::string& owner = owners.try_emplace(selector, worker.name).first->second;
      if (owner == worker.name) return;
      tables.find(worker.name)->find(key)->refuse(formatted("\"{}\" already selects the worker {}", selector, owner));
    };
    for (const std::string& model : worker.models) claim(by_name, model, "models");
    if (worker.command && !worker.command->path_prefix.empty())
      claim(by_prefix, worker.command->path_prefix, "path_prefix");
  }
}

std::vector<WorkerConfig> read_workers(const Setting& top, const fs::path& folder) {
  const Setting* tables = top.find("workers");
  if (tables == nullptr || tables->type != Setting::Type::kTable || tables->children.empty()) {
    (tables != nullptr ? *tables : top)
        .refuse("needs a table for each worker, like [workers.chat], with a `model` or a `command`");
  }
  const std::vector<Misplaced> misplaced = {top_keys(), limit_keys()};
  std::vector<WorkerConfig> workers;
  workers.reserve(tables->children.size());
  for (const Setting& table : tables->children) workers.push_back(read_worker(table, folder, misplaced));
  check_selectors(*tables, workers);
  return workers;
}

}  // namespace

Config parse_config(std::string_view text, const fs::path& file) {
  const Setting top = parse_toml(text, file);
  Names known = names_of<Config>(kTopKeys);
  known.insert(known.end(), {"limits", "workers"});
  check_key_names(top, known, {limit_keys(), worker_keys()});
  if (top.find("api_key") != nullptr && top.find("api_key_file") != nullptr) {
    top.find("api_key_file")->refuse("give `api_key` or `api_key_file`, not both");
  }

  Config config;
  config.file = fs::absolute(file).lexically_normal();
  config.text = text;
  config.folder = config.file.parent_path();
  read_keys<Config>(top, kTopKeys, config);
  if (const Setting* limits = top.find("limits")) {
    check_key_names(*limits, names_of<Limits>(kLimitKeys), {top_keys(), worker_keys()});
    read_keys<Limits>(*limits, kLimitKeys, config.limits);
    if (limits->find("max_buffered") == nullptr) {
      const uint64_t body_bytes = std::min(config.limits.max_body_bytes, UINT64_MAX / kLargestBodiesBuffered);
      config.limits.max_buffered_bytes =
          std::max(config.limits.max_buffered_bytes, kLargestBodiesBuffered * body_bytes);
    }
  }
  config.workers = read_workers(top, config.folder);
  return config;
}

Config load_config(const fs::path& file) {
  std::string text;
  try {
    text = read_file(file);
  } catch (const Error& error) {
    fail_input("{}", error.what());
  }
  return parse_config(text, file);
}

}  // namespace stoker
