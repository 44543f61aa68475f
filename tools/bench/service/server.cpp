#include "tools/bench/service/server.h"

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/install.h"
#include "base/json.h"
#include "ipc/slab_protocol.h"
#include "supervisor/process/procfs.h"
#include "supervisor/records/control_socket.h"

namespace stoker::bench {
namespace {

// What the supervisor says of a spare that is merely still being made.
constexpr std::string_view kSpareOnItsWay = "none is ready";

template <typename T>
T or_empty(const Json& value) {
  return value.is_null() ? T() : value.get<T>();
}

Recovery read_recovery(const Json& json) {
  if (json.is_null()) return {};
  Recovery recovery{.route = json.at("route"), .replaces = or_empty<pid_t>(json.at("replaces")), .ms = json.at("ms")};
  for (const auto& [phase, ms] : json.at("phases").items()) recovery.phases_ms.emplace_back(phase, ms.get<double>());
  for (const auto& [route, why] : json.at("skipped").items()) recovery.skipped[route] = why.get<std::string>();
  if (json.contains("regions")) {
    recovery.region_bytes = json["regions"].at("bytes");
    recovery.regions_ms = json["regions"].at("ms");
  }
  return recovery;
}

Status read_status(const Json& worker) {
  const Json& requests = worker.at("requests");
  Status status{.parked = worker.at("state") == "parked",
                .baseline_on_disk = worker.at("baseline").is_object() && worker["baseline"]["in"] == "disk",
                .requests = requests.at("running").get<int>() + requests.at("waiting").get<int>(),
                .failure = or_empty<std::string>(worker.at("failure")),
                .why_no_route = or_empty<std::string>(worker.at("routes").at(0).at("reason")),
                .snapshot = or_empty<std::string>(worker.at("snapshot")),
                .recovery = read_recovery(worker.at("last_recovery"))};
  if (worker.at("state") == "failed") fail("the worker has failed: {}", status.failure);
  for (const Json& instance : worker.at("instances")) {
    if (instance.at("state") != "ready" && instance.at("state") != "parked") {
      ++status.in_transit;
    } else if (instance.at("role") == "active") {
      status.serving.push_back(instance.at("pid"));
    }
  }
  for (const Json& region : worker.at("regions")) status.region_bytes[region.at("name")] = region.at("bytes");
  return status;
}

}  // namespace

void Recovery::require_route(Route wanted) const {
  const std::string name(to_string(wanted));
  if (route == name) return;
  fail("the worker took the {} route, not {}{}", route, name, skipped.contains(name) ? ": " + skipped.at(name) : "");
}

void kill_replica(pid_t replica, int run) {
  const std::vector<pid_t> all = run % 2 == 0 ? std::vector<pid_t>() : descendants(replica);
  const auto holder = std::ranges::find_if(all, [](pid_t pid) { return !threads_named(pid, kSlabThread).empty(); });
  const pid_t victim = holder == all.end() ? replica : *holder;
  if (::kill(victim, SIGKILL) != 0) fail_errno("cannot kill pid {}", victim);
}

Task<> Server::launch(fs::path config_file, Instant deadline) {
  const fs::path stoker = own_program("../../bin/stoker").lexically_normal();
  const Launch launch{.argv = {stoker, "run", "--config", config_file, "--state-dir", state_.root(), "--snapshot-dir",
                               state_.snapshots()}};
  launched_ = Clock::now();
  std::unique_ptr<Sandbox> sandbox = co_await Sandbox::start(launch);
  program_.emplace(std::move(sandbox), [this](const std::string& line) { note_port(line); });
  while (port_ == 0) {
    program_->require_running(deadline, "listen");
    co_await program_->changed().wait(deadline);
  }
}

Task<> Server::reroute(Route route, Instant deadline) {
  const Json request{{"command", "reload"}};
  co_await send(request, deadline);
  route_ = route;
}

Task<> Server::end() {
  if (program_) co_await program_->end();
}

void Server::note_port(const std::string& line) {
  constexpr std::string_view kWords = "listening on http://";
  const size_t at = line.find(kWords);
  if (port_ == 0 && at != std::string::npos) port_ = parse_listen_address(line.substr(at + kWords.size())).port;
}

Task<Json> Server::send(Json request, Instant deadline) {
  program_->require_running(kNever, "answer");
  Timer give_up([this] { program_->sandbox().kill(); });
  give_up.set(deadline);
  Task<Json> asking = in_thread([state = state_, request] { return ask_supervisor(state, request); });
  co_return co_await asking;
}

Task<Status> Server::ask(Json request, Instant deadline) {
  if (!request.contains("worker")) request["worker"] = kWorkerName;
  const Json result = co_await send(request, deadline);
  if (!result.contains("workers")) co_return read_status(result);
  co_return read_status(result["workers"].at(request["worker"] == kWorkerName ? 0 : 1));
}

Task<Status> Server::status(Instant deadline, const char* worker) {
  return ask({{"command", "status"}, {"worker", worker}}, deadline);
}

Task<Status> Server::migrate(const std::string& device, Instant deadline) {
  return ask({{"command", "migrate"}, {"to", device}, {"force", true}}, deadline);
}

Task<Status> Server::park(Instant deadline) { return ask({{"command", "park"}}, deadline); }
Task<Status> Server::restart(Instant deadline) { return ask({{"command", "restart"}}, deadline); }

Task<Status> Server::scale(int replicas, Instant deadline) {
  return ask({{"command", "scale"}, {"replicas", replicas}}, deadline);
}

Task<Status> Server::settle(Instant deadline, pid_t dead) {
  while (true) {
    Status now = co_await status(deadline + std::chrono::seconds(1));
    const bool replaced = dead == 0 || (now.recovery.replaces == dead && !fs::exists(formatted("/proc/{}", dead)));
    if (replaced && !now.serving.empty() && now.in_transit == 0) {
      if (start_time_ == Duration::zero()) start_time_ = Clock::now() - launched_;
      if (now.why_no_route.empty()) co_return now;
      if (now.why_no_route != kSpareOnItsWay) {
        fail("the {} route cannot be taken: {}", to_string(route_), now.why_no_route);
      }
    }
    if (Clock::now() >= deadline) {
      fail("the worker or its spare was not ready in time{}", now.failure.empty() ? "" : ": " + now.failure);
    }
    co_await sleep_for(kPollInterval);
  }
}

}  // namespace stoker::bench
