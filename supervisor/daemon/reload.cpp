// How a Supervisor moves to a changed config file.

#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "supervisor/daemon/supervisor.h"

namespace stoker {
namespace {

const WorkerConfig* find_worker(const Config& config, const std::string& name) {
  const auto found = std::ranges::find(config.workers, name, &WorkerConfig::name);
  return found == config.workers.end() ? nullptr : &*found;
}

}  // namespace

Task<Json> Supervisor::reload(bool retry_failed) {
  if (host_.config.file.empty()) fail_input("this supervisor was started by `stoker serve`, so it has no file to read");
  const uint64_t number = ++reloads_begun_;
  Task<Config> loading = in_thread([file = host_.config.file] { return load_config(file); });
  Config config = co_await loading;
  if (listener_inherited) config.listen = host_.config.listen;
  if (config.listen.port == 0) config.listen.port = host_.config.listen.port;
  if (config.listen != host_.config.listen) {
    fail_input("`listen` has changed to {}, which takes a new supervisor; nothing was changed",
               to_string(config.listen));
  }
  if (number < reload_in_force_) config = host_.config;  // a newer reload has read the file meanwhile
  reload_in_force_ = std::max(reload_in_force_, number);
  host_.config = config;
  set_log_style(config.json_logs ? LogStyle::kJson : LogStyle::kText);
  if (on_reload) on_reload();

  Json report{
      {"added", Json::array()}, {"removed", Json::array()}, {"changed", Json::array()}, {"unchanged", Json::array()}};
  const std::vector<std::shared_ptr<Worker>> before = workers_;
  for (const std::shared_ptr<Worker>& worker : before) {
    if (find_worker(config, worker->config().name) != nullptr) continue;
    report["removed"].push_back(worker->config().name);
    if (std::erase(workers_, worker) > 0) removed_.push_back(worker);
  }
  for (const std::shared_ptr<Worker>& worker : std::vector(removed_)) {
    co_await worker->stop();
    std::erase(removed_, worker);
  }
  // A worker that an earlier reload is still rolling out must not hold up the correction of another.
  std::ranges::stable_partition(config.workers, [this](const WorkerConfig& wanted) {
    return std::ranges::none_of(workers_, [&wanted](const auto& worker) {
      return worker->wanted_config() == wanted && worker->config() != wanted;
    });
  });
  std::vector<std::string> failures;
  for (const WorkerConfig& wanted : config.workers) {
    try {
      const std::string_view outcome = co_await apply(wanted, retry_failed);
      report[std::string(outcome)].push_back(wanted.name);
    } catch (const Error& error) {
      failures.emplace_back(error.what());
    }
  }
  if (!failures.empty()) fail("{}; the rest of the config has been applied", join(failures, "; "));
  log_info("reloaded {}", config.file.string());
  co_return report;
}

// Says what it did, as a key of the report.
Task<std::string_view> Supervisor::apply(WorkerConfig wanted, bool retry_failed) {
  if (shutting_down_) fail("the supervisor is shutting down");
  const WorkerConfig* newest = find_worker(host_.config, wanted.name);
  if (newest == nullptr || *newest != wanted) fail("a newer reload has changed {} again", wanted.name);
  const auto named = [&wanted](const auto& worker) { return worker->config().name == wanted.name; };
  const auto found = std::ranges::find_if(workers_, named);
  if (found == workers_.end()) {
    const auto added = workers_.emplace_back(Worker::make(host_, wanted));
    co_await added->start();
    co_return "added";
  }
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the list may change during the wait
  const std::shared_ptr<Worker> worker = *found;
  const bool changed = co_await worker->reload(wanted, retry_failed);
  co_return changed ? "changed" : "unchanged";
}

}  // namespace stoker
