// The Launcher's preparations, and its choice of route.

#include "supervisor/service/launcher.h"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/json.h"
#include "base/text.h"
#include "supervisor/snapshot/criu.h"

namespace stoker {
namespace {

bool is_spare(Route route) { return route == Route::kStandby || route == Route::kParked; }

Task<> ask_about_criu(std::string& why_not) { why_not = co_await why_no_snapshots(); }

}  // namespace

Task<Claim> Launcher::bring_up(Instance::Role role, Attempt& attempt, bool snapshot_first) {
  if (role == Instance::Role::kActive) {
    Claim roused = co_await take_resting(attempt);
    if (roused) co_return roused;
  }
  std::optional<Error> last_error;
  for (const Route route : order()) {
    if (is_spare(route) && role != Instance::Role::kActive) continue;
    if (!is_spare(route)) co_await prepare(attempt.phases, role == Instance::Role::kActive);
    // The store is looked at anew each time, as others may write to it.
    if (std::string why = route == Route::kSnapshot ? why_impossible(route) : why_unavailable(route); !why.empty()) {
      attempt.skipped.emplace_back(route, std::move(why));
      continue;
    }
    try {
      Claim claim = co_await take(route, role, attempt, snapshot_first);
      if (!claim && route == Route::kCold) {
        attempt.skipped.clear();
        co_return co_await bring_up(role, attempt, snapshot_first);
      }
      if (!claim) continue;
      attempt.route = route;
      for (const auto& [other, time] : times_) {
        const auto is_other = [other](const auto& entry) { return entry.first == other; };
        if (other < route && context_.config.recovery.empty() && std::ranges::none_of(attempt.skipped, is_other)) {
          attempt.skipped.emplace_back(other, formatted("it has been slower, at {}", format_duration(time)));
        }
      }
      co_return claim;
    } catch (const Error& error) {
      attempt.phases.end(formatted("failed_{}", to_string(route)));
      attempt.skipped.emplace_back(route, error.what());
      if (route != Route::kCold) {
        log_warning("{}: the {} route failed: {}; trying the next", context_.config.name, to_string(route),
                    error.what());
      }
      last_error = error;
    }
  }
  throw Error(last_error.value());  // the cold route is always tried
}

// The replicas that a park has put to rest come first, whatever `recovery` says.
Task<Claim> Launcher::take_resting(Attempt& attempt) {
  while (!crew_.in_place(Instance::Role::kResting).empty()) {
    try {
      Claim claim = co_await rouse(attempt.phases);
      attempt.route = Route::kParked;
      co_return claim;
    } catch (const Error& error) {
      attempt.phases.end("failed_parked");
      log_warning("{}: cannot wake a parked process: {}; trying another route", context_.config.name, error.what());
    }
  }
  co_return Claim();
}

Task<> Launcher::prepare(Phases& phases, bool may_reset) {
  const Mutex::Lock lock = co_await preparing_.lock();
  const bool changed = co_await files_changed();
  if (changed) {
    // A spare made now would not match the instances that are serving.
    if (!may_reset) fail_input("its files have changed; run `stoker restart {}` to use them", context_.config.name);
    log_warning("{}: its files have changed; loading them again", context_.config.name);
    reset(true);
  }
  if (!stamps_) {
    co_await crew_.until_dead_are_gone();
    Job asking;
    if (may_take(Route::kSnapshot)) asking = Job(ask_about_criu(why_no_criu_));
    co_await runtime_.prepare();
    Stamps stamps = co_await stamp_files();
    co_await asking.join();
    stamps_ = std::move(stamps);
    why_no_checkpoint_ = context_.gpu() ? context_.host.driver.why_no_checkpoint() : "";
    report_missing_routes();
  }
  phases.end("prepare");
}

Task<Launcher::Stamps> Launcher::stamp_files() const {
  return in_thread([files = runtime_.files()] {
    Stamps stamps;
    for (const fs::path& file : files) {
      struct stat status{};
      ::stat(file.c_str(), &status);  // a missing file's stamp is all zeros
      stamps.push_back(formatted("{} {}.{}", status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec));
    }
    return stamps;
  });
}

Task<bool> Launcher::files_changed() {
  if (!stamps_) co_return false;
  const Stamps now = co_await stamp_files();
  co_return stamps_&& now != *stamps_;
}

void Launcher::reset(bool files_changed) {
  crew_.kill_all();
  runtime_.forget_regions(files_changed);
  context_.site->clear();
  stamps_.reset();
  canary_.reset();
  canary_failures_ = 0;
}

void Launcher::follow_move(const Place& before, std::optional<std::string> canary) {
  canary_ = std::move(canary);
  canary_failures_ = 0;
  if (before.same_type(context_.place())) return;
  times_.clear();
  snapshots_.forget();
  why_no_checkpoint_ = context_.gpu() ? context_.host.driver.why_no_checkpoint() : "";
  report_missing_routes();
}

void Launcher::report_missing_routes() {
  std::vector<std::string> missing;
  for (const Route route : order()) {
    const std::string why = why_impossible(route);
    if (why.empty() || (route == Route::kParked && context_.config.parked == 0)) continue;
    missing.push_back(formatted("running without the {} route: {}", to_string(route), why));
  }
  const std::string report = join(missing, "; ");
  if (!report.empty() && report != reported_) {
    context_.host.events.record(context_.config.name, "route_missing", LogLevel::kWarning, report);
  }
  reported_ = report;
}

void Launcher::note_time(Route route, Duration time) {
  Duration& best = times_.try_emplace(route, time).first->second;
  best = std::min(best, time);
}

bool Launcher::may_take(Route route) const {
  const std::vector<Route> routes = order();
  return std::ranges::find(routes, route) != routes.end();
}

bool Launcher::lacks_snapshot() const {
  return may_take(Route::kSnapshot) && why_impossible(Route::kSnapshot).empty() && snapshots_.id().empty();
}

std::string Launcher::why_impossible(Route route) const {
  if (route == Route::kSnapshot && !why_no_criu_.empty()) return why_no_criu_;
  return route == Route::kSnapshot || route == Route::kParked ? why_no_checkpoint_ : "";
}

std::string Launcher::why_unavailable(Route route) const {
  if (std::string why = why_impossible(route); !why.empty()) return why;
  if (route == Route::kSnapshot) return snapshots_.id().empty() ? snapshots_.problem() : "";
  if (!is_spare(route)) return "";
  const bool standby = route == Route::kStandby;
  if (!crew_.in_place(standby ? Instance::Role::kStandby : Instance::Role::kParked).empty()) return "";
  return (standby ? context_.config.standby : context_.config.parked) == 0 ? "none is configured" : "none is ready";
}

Json to_json(const Phases& phases) {
  const auto rounded_ms = [](Duration time) { return std::round(to_ms(time) * 100) / 100; };
  Json json{{"ms", rounded_ms(phases.total())}, {"phases", Json::object()}};
  for (const auto& [name, time] : phases.list()) json["phases"][name] = rounded_ms(time);
  return json;
}

Json to_json(const Attempt& attempt) {
  constexpr std::array kCauses{"start", "death", "restart", "scale", "upkeep", "wake", "migrate"};
  Json json{{"route", to_string(attempt.route)}};
  json.update(to_json(attempt.phases));
  json["skipped"] = Json::object();
  for (const auto& [route, why] : attempt.skipped) json["skipped"][std::string(to_string(route))] = why;
  json["snapshot"] = attempt.snapshot.empty() ? Json() : Json(attempt.snapshot);
  json["cause"] = kCauses.at(static_cast<size_t>(attempt.cause));
  json["replaces"] = attempt.replaces == 0 ? Json() : Json(attempt.replaces);
  return json;
}

}  // namespace stoker
