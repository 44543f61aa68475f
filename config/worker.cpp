#include "config/worker.h"

#include <algorithm>
#include <functional>

#include "base/text.h"
#include "config/command.h"

namespace stoker {
namespace {

constexpr size_t kLongestName = 64;
constexpr Range kReplicas{1, 256};
constexpr Range kSpares{0, 256};
constexpr Range kTokens{0, 1 << 24};
constexpr Range kMultiprocessors{0, 1024};

bool fits_in_name(char letter) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
  return kLetters.find(letter) != std::string_view::npos;
}

std::vector<Route> read_routes(const Setting& value) {
  // Each item first, so that a slip is reported on its own line.
  Setting all = value;
  all.type = Setting::Type::kText;
  all.value = join(value.each([](const Setting& item) {
    item.parsed(parse_routes);
    return item.value;
  }),
                   ",");
  if (all.value.empty()) value.refuse("must name a route; leave the key out to allow them all");
  return all.parsed(parse_routes);
}

std::string read_model(const Setting& value) {
  return value.text().starts_with('~') ? value.path().string() : value.text();
}

constexpr Key<EngineConfig> kEngineKeys[] = {
    {"model", [](auto& value, auto& to) { to.model = read_model(value); }},
    {"max_context", [](auto& value, auto& to) { to.max_context = value.integer(kTokens); }},
    {"max_sequences", [](auto& value, auto& to) { to.max_sequences = value.integer({1, 4096}); }},
    {"max_step_tokens", [](auto& value, auto& to) { to.max_step_tokens = value.integer(kTokens); }},
    {"threads", [](auto& value, auto& to) { to.threads = value.integer({0, 1024}); }},
    {"kv_cache", [](auto& value, auto& to) { to.kv_cache_bytes = value.bytes(kKiB); }},
    {"quantize", [](auto& value, auto& to) { to.fp8 = value.parsed(means_fp8); }},
    {"quantize_kv", [](auto& value, auto& to) { to.fp8_kv = value.parsed(means_fp8); }},
    {"decode_sms", [](auto& value, auto& to) { to.decode_sms = value.integer(kMultiprocessors); }},
    {"tuning", [](auto& value, auto& to) { to.tuning = value.path(); }},
};

constexpr Key<WorkerConfig> kSharedKeys[] = {
    {"device", [](auto& value, auto& to) { to.device = value.parsed(parse_device); }},
    {"user", [](auto& value, auto& to) { to.user = value.word(); }},
    {"models", [](auto& value, auto& to) { to.models = value.each(std::mem_fn(&Setting::text)); }},
    {"park_after", [](auto& value, auto& to) { to.park_after = value.duration(); }},
    {"pinned", [](auto& value, auto& to) { to.pinned = value.flag(); }},
    {"replicas", [](auto& value, auto& to) { to.replicas = value.integer(kReplicas); }},
    {"recovery", [](auto& value, auto& to) { to.recovery = read_routes(value); }},
    {"hold_timeout", [](auto& value, auto& to) { to.hold_timeout = value.duration(Duration::zero()); }},
    {"request_timeout", [](auto& value, auto& to) { to.request_timeout = value.duration(); }},
    {"start_timeout", [](auto& value, auto& to) { to.start_timeout = value.duration(); }},
    {"stall_timeout", [](auto& value, auto& to) { to.stall_timeout = value.duration(); }},
    {"driver_timeout", [](auto& value, auto& to) { to.driver_timeout = value.duration(); }},
    {"restart_limit", [](auto& value, auto& to) { to.restart_limit = value.integer({0, 1'000'000'000}); }},
    {"restart_backoff", [](auto& value, auto& to) { to.restart_backoff = value.duration(Duration::zero()); }},
};

constexpr Key<SpareCounts> kSpareKeys[] = {
    {"standby", [](auto& value, auto& to) { to.standby = value.integer(kSpares); }},
    {"parked", [](auto& value, auto& to) { to.parked = value.integer(kSpares); }},
};

Names with_shared_keys(Names names) {
  for (const Names& more : {names_of<WorkerConfig>(kSharedKeys), names_of<SpareCounts>(kSpareKeys)}) {
    names.insert(names.end(), more.begin(), more.end());
  }
  return names;
}

// Why a worker cannot be as it is, and the key at fault, if one is.
struct Objection {
  std::string_view key;
  std::string reason;
};

bool names_route(const WorkerConfig& worker, Route route) { return std::ranges::count(worker.recovery, route) > 0; }

void apply_defaults(WorkerConfig& worker, const SpareCounts& spares, const fs::path& folder) {
  worker.standby = spares.standby.value_or(names_route(worker, Route::kStandby) ? 1 : 0);
  worker.parked = spares.parked.value_or(names_route(worker, Route::kParked) ? 1 : 0);
  if (worker.command && worker.command->cwd.empty()) worker.command->cwd = folder;
}

std::optional<Objection> find_objection(const WorkerConfig& worker) {
  if (worker.name != worker_name_for(worker.name)) {
    return Objection{"", formatted("a worker's name is at most {} letters, digits, dots, dashes and underscores, and "
                                   "starts with a letter or digit; try \"{}\"",
                                   kLongestName, worker_name_for(worker.name))};
  }
  if (worker.command ? worker.command->argv.empty() : worker.engine.model.empty()) {
    return Objection{"", "needs a `model` or a `command`"};
  }
  for (const auto& [key, number, range] : {std::tuple{"replicas", worker.replicas, kReplicas},
                                           {"standby", worker.standby, kSpares},
                                           {"parked", worker.parked, kSpares},
                                           {"max_context", worker.engine.max_context, kTokens},
                                           {"decode_sms", worker.engine.decode_sms, kMultiprocessors}}) {
    if (!range.holds(number)) return Objection{key, range.objection_to(number)};
  }
  for (const auto& [route, count] : {std::pair{Route::kStandby, worker.standby}, {Route::kParked, worker.parked}}) {
    if (count > 0 && !worker.recovery.empty() && !names_route(worker, route)) {
      return Objection{to_string(route),
                       formatted("would never be used, as `recovery` leaves out \"{}\"", to_string(route))};
    }
  }
  if (worker.command && !worker.command->devices.empty() && worker.device != "auto") {
    return Objection{"devices", "give `device` or `devices`, not both"};
  }
  return std::nullopt;
}

void check_worker_keys(const Setting& table, std::vector<Misplaced> misplaced) {
  const Names engine_keys = names_of<EngineConfig>(kEngineKeys);
  const bool has_model = table.find("model") != nullptr;
  const bool has_command = table.find("command") != nullptr;
  if (has_model && has_command) {
    table.find("model")->refuse("a worker has a `model` or a `command`, not both; `models` names those of a command");
  }
  if (has_model) {
    misplaced.push_back({command_key_names(), "is for workers that have a `command`, and this one has a `model`"});
    check_key_names(table, with_shared_keys(engine_keys), misplaced);
  } else if (has_command) {
    misplaced.push_back({engine_keys, "is for workers that have a `model`, and this one has a `command`"});
    check_key_names(table, with_shared_keys(command_key_names()), misplaced);
  } else {
    for (const Setting& inner : table.table()) {
      if (inner.find("model") == nullptr && inner.find("command") == nullptr) continue;
      inner.refuse(formatted("a name with a dot needs quotes: [workers.\"{}.{}\"]", table.name, inner.name));
    }
    check_key_names(table, worker_key_names(), misplaced);
  }
}

}  // namespace

Names worker_key_names() {
  Names names = with_shared_keys(names_of<EngineConfig>(kEngineKeys));
  std::ranges::move(command_key_names(), std::back_inserter(names));
  return names;
}

WorkerConfig read_worker(const Setting& table, const fs::path& folder, std::vector<Misplaced> misplaced) {
  if (table.type != Setting::Type::kTable) table.refuse("each worker is a table, like [workers.chat]");
  check_worker_keys(table, std::move(misplaced));
  WorkerConfig worker{table.name};
  SpareCounts spares;
  read_keys<WorkerConfig>(table, kSharedKeys, worker);
  read_keys<SpareCounts>(table, kSpareKeys, spares);
  read_keys<EngineConfig>(table, kEngineKeys, worker.engine);
  if (table.find("command") != nullptr) read_command(table, worker);

  apply_defaults(worker, spares, folder);
  if (const std::optional<Objection> objection = find_objection(worker)) {
    const Setting* at_fault = table.find(objection->key);
    (at_fault != nullptr ? *at_fault : table).refuse(objection->reason);
  }
  return worker;
}

void complete_worker(WorkerConfig& worker, const SpareCounts& spares, const fs::path& folder) {
  worker.device = parse_device(worker.device);
  apply_defaults(worker, spares, folder);
  if (const std::optional<Objection> objection = find_objection(worker)) {
    fail_input("{}: {}", objection->key.empty() ? one_line(worker.name) : objection->key, objection->reason);
  }
}

std::string worker_name_for(std::string_view model_or_program) {
  std::string name(model_or_program.substr(0, model_or_program.find_last_not_of('/') + 1));
  name.erase(0, name.rfind('/') + 1);
  std::ranges::replace_if(name, [](char letter) { return !fits_in_name(letter); }, '-');
  name.erase(0, name.find_first_not_of("._-"));
  return name.empty() ? "worker" : name.substr(0, kLongestName);
}

}  // namespace stoker
