// The Launcher's preparations, and its choice of route.

#include "supervisor/service/launcher.h"

#include <algorithm>

#include "base/hash.h"
#include "base/text.h"
#include "supervisor/instance/serialization.h"
#include "supervisor/snapshot/criu.h"
#include "supervisor/snapshot/dependencies.h"

namespace stoker {
namespace {

using Cause = Attempt::Cause;
using Role = Instance::Role;

// A file that has gone is given this long to come back as it was, as a deployment may be replacing it.
constexpr Duration kMissingFilePatience = std::chrono::seconds(5);

bool is_spare(Route route) { return route == Route::kStandby || route == Route::kParked; }

}  // namespace

Task<> Launcher::prepare() {
  const Mutex::Lock lock = co_await preparing_.lock();
  if (stamps_) co_return;
  co_await context_.instances.until_dead_are_gone();
  Job asking(ask_about_criu());
  co_await program_.prepare();
  Task<std::vector<FileStamp>> stamping =
      in_thread([files = program_.files()] { return stamp_dependencies(files, {}, WallClock::now()); });
  std::vector<FileStamp> stamps = co_await stamping;
  co_await asking.join();
  std::string contents;
  for (const FileStamp& file : stamps)
    contents +=
        formatted("{} {} {} {}\n", file.path, file.bytes, file.checksum, file.checksum.empty() ? file.modified_ns : 0);
  context_.files_digest = hash_text(contents).hex();
  stamps_ = std::move(stamps);
  why_no_checkpoint_ = context_.gpu() ? context_.host.driver.why_no_checkpoint() : "";
  report_missing_routes();
}

Task<> Launcher::ask_about_criu() {
  try {
    if (may_take(Route::kSnapshot)) why_no_criu_ = co_await why_no_snapshots();
  } catch (const Error&) {
    why_no_criu_.clear();  // the check itself has failed, and the first dump or restore makes it again
  }
}

Task<std::string> Launcher::changed_file() {
  const Instant deadline = after(kMissingFilePatience);
  bool was_missing = false;
  while (stamps_) {
    Task<std::string> comparing = in_thread([stamps = *stamps_] {
      for (const FileStamp& file : stamps) {
        if (const std::string how = how_changed(file); !how.empty()) return formatted("{} {}", file.path, how);
      }
      return std::string();
    });
    std::string change = co_await comparing;
    was_missing = was_missing || change.ends_with("is gone");
    if (change.empty() || !was_missing || Clock::now() > deadline) co_return change;
    co_await sleep_for(std::chrono::milliseconds(20));
  }
  co_return "";
}

// A new process reads the files as they are now, and so must not join instances that were made from others.
Task<> Launcher::get_ready(Attempt& attempt) {
  const std::string changed = co_await changed_file();
  if (!changed.empty() && stamps_) {
    const bool recovering =
        attempt.cause == Cause::kStart || attempt.cause == Cause::kDeath || attempt.cause == Cause::kWake;
    if (!recovering || context_.instances.serving() > 0)
      fail_input("{}; run `stoker restart {}` to use the files as they are now", changed, context_.config.name);
    log_warning("{}: {}; loading its files again", context_.config.name, changed);
    router_.release_requests();
    reset();
  }
  co_await prepare();
  co_await program_.load();
  attempt.phases.end("prepare");
}

void Launcher::reset() {
  for (const auto& instance : context_.instances.all()) instance->kill();
  program_.forget_regions();
  context_.placement->clear();
  stamps_.reset();
  canary_.reset();
  canary_failures_ = 0;
}

void Launcher::observe(ObservedState& seen) const {
  seen.has_reference = canary_.has_value();
  seen.lacks_snapshot = lacks_snapshot();
  seen.can_checkpoint = why_no_checkpoint_.empty();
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
  if (!context_.instances.in_place(standby ? Role::kStandby : Role::kParked).empty()) return "";
  return (standby ? context_.config.standby : context_.config.parked) == 0 ? "none is configured" : "none is ready";
}

// The snapshot is left out: the next supervisor finds it again, or finds it stale and takes another.
Json Launcher::serialize() const {
  return {{"stamps", stamps_.value()},
          {"files_digest", context_.files_digest},
          {"canary", canary_.value()},
          {"why_no_criu", why_no_criu_},
          {"why_no_checkpoint", why_no_checkpoint_},
          {"usual_readiness", context_.usual_readiness},
          {"times", times_}};
}

void Launcher::inherit(const Json& saved) {
  saved.at("stamps").get_to(stamps_.emplace());
  context_.files_digest = saved.at("files_digest");
  canary_ = saved.at("canary").get<std::string>();
  canary_may_change_ = !context_.config.command;
  inherited_at_ = Clock::now();
  why_no_criu_ = saved.at("why_no_criu");
  why_no_checkpoint_ = saved.at("why_no_checkpoint");
  saved.at("usual_readiness").get_to(context_.usual_readiness);
  saved.at("times").get_to(times_);
}

}  // namespace stoker
