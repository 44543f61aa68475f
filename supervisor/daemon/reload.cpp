// How a Supervisor moves to a changed config file.

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "supervisor/daemon/supervisor.h"

namespace stoker {
namespace {

// The other keys can change under running instances.
bool same_program(const WorkerConfig& a, const WorkerConfig& b) {
  return a.engine == b.engine && a.command == b.command && a.device == b.device && a.user == b.user;
}

const WorkerConfig* find_worker(const Config& config, const std::string& name) {
  const auto found = std::ranges::find(config.workers, name, &WorkerConfig::name);
  return found == config.workers.end() ? nullptr : &*found;
}

}  // namespace

Task<Json> Supervisor::reload() {
  if (host_.config.file.empty()) fail_input("this supervisor was started by `stoker serve`, so it has no file to read");
  const Mutex::Lock lock = co_await reloading_.lock();
  Task<Config> loading = in_thread([file = host_.config.file] { return load_config(file); });
  Config config = co_await loading;
  if (listener_inherited) config.listen = host_.config.listen;
  if (config.listen.port == 0) config.listen.port = host_.config.listen.port;
  if (config.listen != host_.config.listen) {
    fail_input("`listen` has changed to {}, which takes a new supervisor; nothing was changed",
               to_string(config.listen));
  }
  host_.config = config;
  set_log_style(config.json_logs ? LogStyle::kJson : LogStyle::kText);
  if (on_reload) on_reload();

  Json report{
      {"added", Json::array()}, {"removed", Json::array()}, {"changed", Json::array()}, {"unchanged", Json::array()}};
  const std::vector<std::shared_ptr<Worker>> before = workers_;
  for (const std::shared_ptr<Worker>& worker : before) {
    if (find_worker(config, worker->config().name) != nullptr) continue;
    report["removed"].push_back(worker->config().name);
    co_await dismiss(worker);
  }
  std::vector<std::string> failures;
  for (const WorkerConfig& wanted : config.workers) {
    try {
      const std::string_view outcome = co_await apply(wanted);
      report[std::string(outcome)].push_back(wanted.name);
    } catch (const Error& error) {
      failures.emplace_back(error.what());
    }
  }
  if (!failures.empty()) fail("{}; the rest of the file is in force", join(failures, "; "));
  log_info("reloaded {}", config.file.string());
  co_return report;
}

// Says what it did, as a key of the report.
Task<std::string_view> Supervisor::apply(const WorkerConfig& wanted) {
  if (shutting_down_) fail("the supervisor is shutting down");
  const auto named = [&wanted](const auto& worker) { return worker->config().name == wanted.name; };
  const auto found = std::ranges::find_if(workers_, named);
  if (found == workers_.end()) {
    const auto added = workers_.emplace_back(std::make_shared<Worker>(host_, wanted));
    co_await added->start();
    co_return "added";
  }
  const std::shared_ptr<Worker>& old = *found;
  if (old->config() == wanted) co_return "unchanged";
  if (same_program(old->config(), wanted)) {
    old->reconfigure(wanted);
  } else {
    co_await roll(old, std::make_shared<Worker>(host_, wanted));
  }
  co_return "changed";
}

// The old worker serves until the new one is ready if both fit. Otherwise the new one holds requests meanwhile.
Task<> Supervisor::roll(std::shared_ptr<Worker> old, std::shared_ptr<Worker> successor) {
  const auto swap = [this](const std::shared_ptr<Worker>& out, const std::shared_ptr<Worker>& in) {
    std::ranges::replace(workers_, out, in);
    std::erase(aside_, in);
    aside_.push_back(out);
  };
  const bool wanted_running = old->state() != WorkerState::kStopped;
  const bool beside = co_await old->has_room_for_a_twin();
  if (shutting_down_) fail("the supervisor is shutting down");
  aside_.push_back(successor);
  std::optional<Error> failure;
  try {
    if (!beside) swap(old, successor);
    const std::shared_ptr<Worker> in_the_way = beside ? nullptr : old;
    if (wanted_running) co_await successor->start(in_the_way);
  } catch (const Error& error) {
    failure = Error(formatted("{}; it keeps its old settings", error.what()));
  }
  if (!failure) {
    if (beside) swap(old, successor);
    co_await dismiss(old);
    co_return;
  }
  if (!beside) swap(successor, old);
  if (!shutting_down_ && !beside) co_await old->start(successor);
  co_await dismiss(successor);
  throw Error(*failure);
}

Task<> Supervisor::dismiss(std::shared_ptr<Worker> worker) {
  if (std::erase(workers_, worker) > 0) aside_.push_back(worker);
  co_await worker->step_down();
  std::erase(aside_, worker);
}

}  // namespace stoker
