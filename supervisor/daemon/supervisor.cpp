#include "supervisor/daemon/supervisor.h"

#include <unistd.h>

#include "base/install.h"
#include "base/json.h"
#include "base/text.h"
#include "supervisor/instance/devices.h"

namespace stoker {

Supervisor::Supervisor(Config config, const StateFolder& state, UniqueFd claim)
    : claim_(claim ? std::move(claim) : state.claim()), host_(std::move(config), state) {
  for (const WorkerConfig& worker : host_.config.workers) workers_.push_back(Worker::make(host_, worker));
}

std::shared_ptr<Worker> Supervisor::worker(const std::string& name) const {
  std::vector<std::string> names;
  for (const auto& worker : workers_) {
    if (worker->config().name == name) return worker;
    names.push_back(worker->config().name);
  }
  const std::string hint = suggestion(name, names);
  fail_input("there is no worker \"{}\"{}", name, hint.empty() ? "; there are: " + join(names, ", ") : hint);
}

Json Supervisor::status() const {
  Json status{{"version", version()},
              {"pid", ::getpid()},
              {"started", format_time(started_)},
              {"listen", to_string(host_.config.listen)},
              {"state_dir", host_.state.root().string()},
              {"workers", Json::array()}};
  for (const auto& worker : workers_) status["workers"].push_back(worker->status());
  return status;
}

Task<Place> Supervisor::place_named(std::string name) {
  const bool bare_index = !name.empty() && name.find_first_not_of("0123456789") == std::string::npos;
  const std::string device = parse_device(bare_index ? "cuda:" + name : name);
  if (device == "auto") fail_input("name the device: a GPU's index or UUID, or \"cpu\"");
  co_return co_await find_place(host_.driver, host_.config, device);
}

Task<Json> Supervisor::drain(Place place) {
  Json report{{"device", place.name()}, {"moved", Json::array()}};
  std::vector<std::string> failures;
  const std::vector<std::shared_ptr<Worker>> all = workers_;
  for (const std::shared_ptr<Worker>& worker : all) {
    if (!worker->uses(place)) continue;
    try {
      co_await worker->leave_device(place);
      report["moved"].push_back({{"worker", worker->config().name}, {"to", names_of(worker->placement().devices)}});
    } catch (const Error& error) {
      failures.emplace_back(error.what());
    }
  }
  if (!failures.empty()) fail("{} is not empty: {}", place.name(), join(failures, "; "));
  co_return report;
}

void Supervisor::request_shutdown() {
  shutting_down_ = true;
  changed_.notify_all();
}

Task<> Supervisor::until_shutdown_requested() {
  while (!shutting_down_) co_await changed_.wait();
}

Task<> Supervisor::stop_all() {
  std::vector<Job> stopping;
  std::vector<std::shared_ptr<Worker>> all = workers_;
  all.insert(all.end(), removed_.begin(), removed_.end());
  stopping.reserve(all.size());
  for (const auto& worker : all) stopping.emplace_back(worker->stop());
  for (Job& job : stopping) co_await job.join();
  host_.shared_regions.clear();
}

}  // namespace stoker
