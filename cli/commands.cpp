#include "cli/commands.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/screen.h"
#include "cli/status_view.h"
#include "cli/stopwatch.h"
#include "cli/tail.h"
#include "cli/trials.h"
#include "supervisor/async/loop.h"
#include "supervisor/instance/devices.h"
#include "supervisor/policy/routes.h"
#include "supervisor/records/control_socket.h"
#include "supervisor/snapshot/store.h"

namespace stoker::cli {
namespace {

void print(std::string_view text) { write_all(STDOUT_FILENO, text, "the output"); }

// For a command that may take long.
Json carry_out(const Target& target, const Json& request, std::vector<UniqueFd>* fds = nullptr) {
  const Stopwatch stopwatch(std::string(trim(request.value("command", "") + " " + request.value("worker", ""))));
  return ask_supervisor(target.state, request, fds);
}

void ask_about_worker(const Target& target, const Json& request) {
  const Json worker = carry_out(target, request);
  report(target, worker, render_worker(worker, Detail::kBrief));
}

std::vector<std::string> workers_with_logs(const StateFolder& state) {
  std::vector<std::string> names;
  std::error_code no_folder;
  for (const fs::directory_entry& entry : fs::directory_iterator(state.log("").parent_path(), no_folder)) {
    if (entry.path().extension() == ".log") names.push_back(entry.path().stem());
  }
  return names;
}

// Null for a line that was cut short. Json::parse() here would give the whole program this folder's unoptimised
// copy of the parser.
Json parse_event(std::string_view line) {
  try {
    return parse_json(line, "an event");
  } catch (const Error&) {
    return {};
  }
}

// The latest first.
Json recent_recoveries(const StateFolder& state) {
  constexpr size_t kEventsRead = 500;
  constexpr size_t kShown = 10;
  Json recoveries = Json::array();
  tail(state.events(), kEventsRead, false, [&recoveries](std::string_view line) {
    Json event = parse_event(line);
    if (event.is_object() && event.value("event", "") == "recovery") recoveries.push_back(std::move(event));
  });
  std::reverse(recoveries.begin(), recoveries.end());
  if (recoveries.size() > kShown) recoveries.erase(recoveries.begin() + kShown, recoveries.end());
  return recoveries;
}

// The supervisor's status with its "recoveries". Events are read again only when there are new ones.
class Overview {
 public:
  explicit Overview(const StateFolder& state) : state_(state) {}

  Json look() {
    Json status = ask_supervisor(state_, {{"command", "status"}});
    std::error_code no_events;
    const uintmax_t bytes = fs::file_size(state_.events(), no_events);
    if (std::exchange(events_bytes_, bytes) != bytes) recoveries_ = recent_recoveries(state_);
    status["recoveries"] = recoveries_;
    return status;
  }

 private:
  const StateFolder& state_;
  uintmax_t events_bytes_ = 0;
  Json recoveries_ = Json::array();
};

}  // namespace

void report(const Target& target, const Json& json, const std::string& text) {
  print(target.json ? to_text(json, 2) + "\n" : text);
}

void status(const Target& target, const std::string& worker, bool verbose) {
  Json status = ask_supervisor(target.state, {{"command", "status"}});
  if (!worker.empty()) {
    std::vector<std::string> names;
    for (const Json& each : status.at("workers")) names.push_back(each.at("name"));
    const auto found = std::ranges::find(names, worker);
    if (found == names.end()) fail_input("there is no worker \"{}\"{}", worker, suggestion(worker, names));
    status["workers"] = Json::array({status["workers"][found - names.begin()]});
  }
  report(target, status, render_status(status, verbose ? Detail::kVerbose : Detail::kBrief));
}

void top(const Target& target) {
  Overview overview(target.state);
  Json view = overview.look();
  if (target.json || ::isatty(STDOUT_FILENO) == 0) return report(target, view, render_overview(view));
  Screen screen;
  while (true) {
    screen.draw(render_overview(view) + "\nq quits");
    if (screen.wait_for_key(std::chrono::seconds(1)) == 'q') return;
    view = overview.look();
  }
}

bool doctor(const Target& target) {
  const std::vector<Finding> findings = try_host(target.state.root());
  Json diagnosis;
  for (const Finding& each : findings) {
    diagnosis["checks"].push_back(
        {{"name", each.name}, {"ok", each.ok}, {"detail", each.detail}, {"fix", each.ok ? Json() : Json(each.fix)}});
  }
  bool can_serve = false;
  for (const Route route : order_routes({}, {})) {
    const auto obstacle = std::ranges::find_if(
        findings, [route](const Finding& each) { return std::ranges::count(each.costs, route) > 0; });
    const bool available = obstacle == findings.end();
    can_serve = can_serve || available;
    diagnosis["routes"].push_back({{"route", to_string(route)},
                                   {"available", available},
                                   {"reason", available ? Json() : Json(obstacle->detail)},
                                   {"fix", available ? Json() : Json(obstacle->fix)}});
  }
  report(target, diagnosis, render_diagnosis(diagnosis));
  return can_serve;
}

void operate(const Target& target, const std::string& command, const std::string& worker) {
  ask_about_worker(target, {{"command", command}, {"worker", worker}});
}

void restart(const Target& target, const std::string& worker, bool cold) {
  ask_about_worker(target, {{"command", "restart"}, {"worker", worker}, {"cold", cold}});
}

void scale(const Target& target, const std::string& worker, int replicas) {
  ask_about_worker(target, {{"command", "scale"}, {"worker", worker}, {"replicas", replicas}});
}

void migrate(const Target& target, const std::string& worker, const std::string& device, bool force) {
  ask_about_worker(target, {{"command", "migrate"}, {"worker", worker}, {"to", device}, {"force", force}});
}

void drain(const Target& target, const std::string& device) {
  const Json outcome = carry_out(target, {{"command", "drain"}, {"device", device}});
  std::string text;
  for (const Json& move : outcome.at("moved")) {
    text += formatted("{} is on {} now\n", move.at("worker").get<std::string>(), move.at("to").get<std::string>());
  }
  report(target, outcome, text + formatted("no worker is on {}\n", outcome.at("device").get<std::string>()));
}

std::vector<RegionHandle> live_regions(const Target& target, const Snapshot& snapshot) {
  std::vector<UniqueFd> fds;
  const Json list = carry_out(target, {{"command", "regions"}, {"worker", snapshot.manifest.info.worker}}, &fds);
  std::vector<RegionHandle> regions;
  for (const Json& each : list) {
    regions.push_back(
        {each.at("name"), each.at("device"), each.at("bytes"), each.at("writable"), std::move(fds.at(regions.size()))});
  }
  return regions;
}

void create_snapshot(const Target& target, const std::string& worker) {
  const Json made = carry_out(target, {{"command", "snapshot"}, {"worker", worker}});
  report(target, made, formatted("{}  {}  {}\n", made["id"].get<std::string>(), worker, format_bytes(made["bytes"])));
}

void restore_snapshot(const Target& target, const std::string& id) {
  const Snapshot snapshot = SnapshotStore(target.state.snapshots()).find(id);
  if (!snapshot.damage.empty()) fail("cannot restore snapshot {}: {}", snapshot.id, snapshot.damage);
  ask_about_worker(target,
                   {{"command", "restart"}, {"worker", snapshot.manifest.info.worker}, {"snapshot", snapshot.id}});
}

void reload(const Target& target, bool exec) {
  const Json outcome =
      carry_out(target, {{"command", exec ? "exec" : "reload"}, {"program", fs::read_symlink("/proc/self/exe")}});
  std::string text;
  for (const char* fate : {"added", "removed", "changed", "unchanged"}) {
    const std::vector<std::string> names = outcome.value(fate, Json::array());
    if (!names.empty()) text += formatted("{}: {}\n", fate, join(names, ", "));
  }
  if (exec) text += formatted("the supervisor is now {}\n", one_line(outcome.at("program").get<std::string>()));
  report(target, outcome, text);
}

Identity host_identity(const SnapshotInfo& info) {
  if (!info.identity.contains("GPU")) return {};
  static const GpuInventory host = [] {
    EventLoop loop;
    Driver driver;
    loop.run(driver.gpus());
    return driver.inventory();
  }();
  const std::vector<Gpu>& gpus = host.gpus;
  if (gpus.empty()) return {{"GPU", "absent"}};
  // Its own GPUs if they are here, or else others, if possible of their type.
  const std::vector<std::string> own = view_of(info).own;
  if (gpus.size() < own.size()) return {{"GPU", formatted("only {} of them", gpus.size())}};
  Devices devices;
  for (const Gpu& gpu : gpus) devices.push_back({gpu});
  std::ranges::stable_sort(devices, {}, [&](const Place& place) {
    return std::pair(std::ranges::find(own, place.gpu->uuid), place.gpu->name != info.identity.at("GPU"));
  });
  devices.resize(own.size());
  try {
    return identity_for(info, devices, host);
  } catch (const Error& error) {
    return {{"GPU", formatted("{}, but {}", devices.front().gpu->name, error.what())}};
  }
}

// On a thread that is left behind if the supervisor is stopped or hung.
std::optional<std::map<std::string, Identity>> configured_identities(const Target& target) {
  std::packaged_task<Json()> ask([state = target.state] { return ask_supervisor(state, {{"command", "status"}}); });
  std::future<Json> answer = ask.get_future();
  std::thread(std::move(ask)).detach();
  if (answer.wait_for(std::chrono::seconds(5)) != std::future_status::ready) return std::nullopt;
  try {
    const Json status = answer.get();
    std::map<std::string, Identity> identities;
    for (const Json& worker : status.at("workers")) {
      const Json identity = worker.value("identity", Json());
      identities[worker.at("name")] = identity.is_null() ? Identity() : identity.get<Identity>();
    }
    return identities;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void shut_down(const Target& target) {
  const pid_t pid = ask_supervisor(target.state, {{"command", "shutdown"}});
  const UniqueFd process(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  pollfd exit{.fd = process.get(), .events = POLLIN};
  if (process) TEMP_FAILURE_RETRY(::poll(&exit, 1, -1));
  report(target, {{"pid", pid}, {"state", "exited"}}, formatted("the supervisor (pid {}) has shut down\n", pid));
}

void logs(const Target& target, const std::string& worker, const TailFlags& flags) {
  const std::vector<std::string> names = workers_with_logs(target.state);
  if (std::ranges::find(names, worker) == names.end()) {
    fail_input("{} has no log of a worker \"{}\"{}", target.state.root().string(), worker, suggestion(worker, names));
  }
  tail(target.state.log(worker), flags.lines, flags.follow, [&target](std::string_view line) {
    print(formatted("{}\n", target.json ? to_text({{"line", line}}) : std::string(line)));
  });
}

void events(const Target& target, const std::string& worker, const TailFlags& flags) {
  if (!fs::is_directory(target.state.root())) fail("no supervisor has used {}", target.state.root().string());
  const auto show = [&target](std::string_view line) {
    const Json event = parse_event(line);
    const std::string text =
        formatted("{} {}: {}", event.value("time", ""), event.value("worker", ""), event.value("message", ""));
    print(formatted("{}\n", target.json ? std::string(line) : one_line(text)));
  };
  tail(target.state.events(), flags.lines, flags.follow, show, [&worker](std::string_view line) {
    const Json event = parse_event(line);
    return event.is_object() && (worker.empty() || event.value("worker", "") == worker);
  });
}

}  // namespace stoker::cli
