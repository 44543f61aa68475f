#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/json_fwd.h"
#include "config/config.h"
#include "supervisor/records/state_folder.h"
#include "tools/bench/service/program.h"
#include "tools/bench/service/subject.h"

namespace stoker::bench {

// How the serving instance came to be, as the supervisor tells it.
struct Recovery {
  // Throws an Error, with the supervisor's reason, unless it took that route.
  void require_route(Route wanted) const;

  std::string route;
  pid_t replaces = 0;
  double ms = 0;
  std::vector<std::pair<std::string, double>> phases_ms;
  std::map<std::string, std::string> skipped;
  uint64_t region_bytes = 0;  // that a wake copied back, beside its phases
  double regions_ms = 0;
};

// The parts of `stoker status` that measurements use.
struct Status {
  std::vector<pid_t> serving;
  bool parked = false;
  bool baseline_on_disk = false;
  int in_transit = 0;  // instances that are starting or stopping
  int requests = 0;    // running or waiting
  std::string failure;
  std::string why_no_route;  // why the first route cannot be taken now
  std::string snapshot;
  std::map<std::string, uint64_t> region_bytes;
  Recovery recovery;
};

// Kills the replica's main process, or in every other run a child that holds the GPU, if it has one.
void kill_replica(pid_t replica, int run);

// A supervisor with one worker, or twins, which come back by one route.
class Server {
 public:
  Server(StateFolder state, Route route) : state_(std::move(state)), route_(route) {}

  // Runs `stoker run`, and returns as soon as it listens. The worker is not ready yet.
  Task<> launch(fs::path config_file, Instant deadline);
  // Reloads the config file, which now names that route.
  Task<> reroute(Route route, Instant deadline);
  Task<> end();

  Route route() const { return route_; }
  Instant launched() const { return launched_; }
  Duration start_time() const { return start_time_; }  // zero until it has settled
  uint16_t port() const { return port_; }
  pid_t pid() const { return program_->sandbox().pid(); }
  std::string last_words() const { return program_ ? program_->last_words() : ""; }

  // A supervisor that has not answered by the deadline is killed.
  Task<Status> status(Instant deadline, const char* worker = kWorkerName);
  Task<Status> park(Instant deadline);
  Task<Status> migrate(const std::string& device, Instant deadline);  // also to where it is
  Task<Status> restart(Instant deadline);
  Task<Status> scale(int replicas, Instant deadline);

  // Waits until the worker serves, nothing is starting or stopping, and the route can be taken. If `dead` is given,
  // that process must also have been replaced and reaped.
  Task<Status> settle(Instant deadline, pid_t dead = 0);

 private:
  Task<Json> send(Json request, Instant deadline);
  Task<Status> ask(Json request, Instant deadline);
  void note_port(const std::string& line);

  StateFolder state_;
  Route route_;
  Instant launched_;
  Duration start_time_{};
  uint16_t port_ = 0;
  std::optional<Program> program_;
};

// Often enough to waste no time, and seldom enough not to slow the supervisor.
inline constexpr Duration kPollInterval = std::chrono::milliseconds(10);

}  // namespace stoker::bench
