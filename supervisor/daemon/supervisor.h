#pragma once

#include <memory>
#include <string>
#include <vector>

#include "supervisor/service/worker.h"

namespace stoker {

// The workers of one state folder.
class Supervisor {
 public:
  // Throws an Error if another supervisor has the folder, unless `claim` is this process's own from before an exec.
  Supervisor(Config config, const StateFolder& state, UniqueFd claim = {});

  Host& host() { return host_; }
  const std::vector<std::shared_ptr<Worker>>& workers() const { return workers_; }
  // Throws a bad-input Error that suggests the near name.
  std::shared_ptr<Worker> worker(const std::string& name) const;

  WallClock::time_point started() const { return started_; }
  Json status() const;

  // Reads the config file again and applies what has changed, dropping no request. Gives the workers' names as
  // {"added", "removed", "changed", "unchanged"}. A bad file changes nothing, and a worker that cannot start with its
  // new settings keeps its old ones; either way it throws an Error.
  // A newer reload does not wait for an older one.
  Task<Json> reload(bool retry_failed = true);
  std::function<void()> on_reload;  // host().config has been replaced
  bool listener_inherited = false;  // then the file's `listen` does not count

  // The device that a command names: as the `device` key does, or a GPU by its bare index.
  Task<Place> place_named(std::string name);
  // Moves every worker off it, and gives {"device", "moved": [{"worker", "to"}]}. If some cannot go, the others still
  // do.
  Task<Json> drain(Place place);

  void request_shutdown();
  bool shutting_down() const { return shutting_down_; }
  Task<> until_shutdown_requested();
  // Drains and stops every worker, all at once.
  Task<> stop_all();

 private:
  friend class Succession;

  Task<std::string_view> apply(WorkerConfig wanted, bool retry_failed);

  UniqueFd claim_;
  Host host_;
  WallClock::time_point started_ = WallClock::now();
  std::vector<std::shared_ptr<Worker>> workers_;  // requests keep theirs alive
  std::vector<std::shared_ptr<Worker>> removed_;  // by a reload, and still stopping
  uint64_t reloads_begun_ = 0;
  uint64_t reload_in_force_ = 0;  // the newest that has read a good file
  bool shutting_down_ = false;
  Condition changed_;
};

}  // namespace stoker
