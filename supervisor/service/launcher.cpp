// The Launcher's preparations, and its choice of route.

#include "supervisor/service/launcher.h"

#include <algorithm>

#include "base/finally.h"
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

Launcher::Launcher(WorkerContext& context, Program& program, Router& router)
    : context_(context),
      program_(program),
      router_(router),
      snapshots_(context, program),
      regions_(context),
      inputs_(context, [this](bool snapshot_is_void) { on_state_saved(snapshot_is_void); }) {}

Task<> Launcher::prepare() {
  const Mutex::Lock lock = co_await preparing_.lock();
  if (stamps_) co_return;
  co_await context_.instances.until_dead_are_gone();
  Job asking(ask_about_criu());
  co_await program_.prepare();
  Task<std::vector<FileStamp>> stamping =
      in_thread([files = program_.files()] { return stamp_dependencies(files, {}, WallClock::now(), true); });
  std::vector<FileStamp> stamps = co_await stamping;
  co_await asking.join();
  use_stamps(std::move(stamps));
  hashing_ = Job(hash_large_files());
  why_no_checkpoint_ = context_.gpu() ? context_.host.driver.why_no_checkpoint() : "";
  if (why_no_checkpoint_.empty() && context_.has_gpu_ranks())
    why_no_checkpoint_ = why_no_checkpoint_of_ranks(*context_.config.command);
  report_missing_routes();
}

void Launcher::use_stamps(std::vector<FileStamp> stamps) {
  std::string contents;
  for (const FileStamp& file : stamps) {
    contents +=
        formatted("{} {} {} {}\n", file.path, file.bytes, file.checksum, file.checksum.empty() ? file.changed_ns : 0);
  }
  context_.files_digest = hash_text(contents).hex();
  stamps_ = std::move(stamps);
}

// No start waits for this. Until it has ended, a large file that is touched counts as changed.
Task<> Launcher::hash_large_files() {
  if (!stamps_ || std::ranges::count(*stamps_, "", &FileStamp::checksum) == 0) co_return;
  Task<std::vector<FileStamp>> hashing = in_thread([stamps = *stamps_] { return with_checksums(stamps); });
  use_stamps(co_await hashing);
}

Task<> Launcher::ask_about_criu() {
  try {
    if (may_take(Route::kSnapshot)) why_no_criu_ = co_await why_no_snapshots();
  } catch (const Error&) {
    why_no_criu_.clear();  // the check itself has failed, and the first dump or restore makes it again
  }
}

// The named files are a model's, or those of `depends_on_files`.
Task<std::string> Launcher::compare_named_files() {
  return in_thread([stamps = stamps_.value_or(std::vector<FileStamp>())] {
    for (const FileStamp& file : stamps) {
      if (const std::string how = how_changed(file); !how.empty()) return formatted("{} {}", file.path, how);
    }
    return std::string();
  });
}

Task<std::string> Launcher::changed_named_file() {
  const Instant deadline = after(kMissingFilePatience);
  bool was_missing = false;
  while (stamps_) {
    std::string change = co_await compare_named_files();
    was_missing = was_missing || change.ends_with("is gone");
    if (change.empty() || !was_missing || Clock::now() > deadline) co_return change;
    co_await sleep_for(std::chrono::milliseconds(20));
  }
  co_return "";
}

Task<std::string> Launcher::changed_file() {
  const std::string named = co_await changed_named_file();
  if (!named.empty()) co_return named;
  const std::optional<InputChange> change = co_await inputs_.find_deployment();
  if (change) co_return change->describe();
  co_return co_await inputs_.find_change_in_warm_up();
}

Task<> Launcher::look_for_change(Instant deadline) {
  if (!looking_.running()) looking_ = Job(note_change());
  co_await looked_.wait(deadline);
}

Task<> Launcher::note_change() {
  const Finally done([this] { looked_.notify_all(); });
  const std::string named = co_await compare_named_files();
  const std::optional<InputChange> change = co_await inputs_.find_deployment();
  last_change_ = named.empty() && change ? change->describe() : named;
}

// The controller is woken as by a change of an instance, so that it takes a new snapshot.
void Launcher::on_state_saved(bool snapshot_is_void) {
  canary_may_change_ = canary_.has_value();
  if (snapshot_is_void) snapshots_.forget("the worker has saved state since its snapshot");
  report_missing_routes();
  const Instances::List replicas = context_.instances.in_place(Role::kActive);
  if (!replicas.empty()) context_.instances.on_change(replicas.front());
}

Task<Routes::Overlap> Launcher::overlap() {
  if (!context_.config.command) co_return Overlap::kFull;
  for (const Role role : {Role::kActive, Role::kResting}) {
    const Instances::List replicas = context_.instances.in_place(role);
    for (const auto& replica : replicas) {
      const bool exclusive = co_await processes_of(*replica).is_exclusive();
      if (exclusive) co_return Overlap::kNone;
    }
  }
  if (!inputs_.active()) co_return Overlap::kFull;
  co_await inputs_.end_outdated_spares();
  co_return inputs_.saves_state() ? Overlap::kProofOnly : Overlap::kUnlessSaved;
}

Task<bool> Launcher::is_outdated(std::shared_ptr<Instance> instance) {
  co_return co_await inputs_.is_outdated(processes_of(*instance));
}

// A new process reads the files as they are now, and so must not join instances that were made from others. A name that
// has merely come or gone is no reason to leave a worker short of replicas.
Task<> Launcher::get_ready(Attempt& attempt) {
  std::string changed = co_await changed_named_file();
  const std::optional<InputChange> input = co_await inputs_.find_deployment();
  const bool recovering =
      attempt.cause == Cause::kStart || attempt.cause == Cause::kDeath || attempt.cause == Cause::kWake;
  const bool alone = recovering && context_.instances.serving() == 0;
  if (changed.empty() && input && (alone || (input->rewritten && input->by == InputChange::By::kOthers)))
    changed = input->describe();
  if (!changed.empty() && stamps_) {
    if (!alone)
      fail_input("{}; run `stoker restart {}` to use the files as they are now", changed, context_.config.name);
    log_warning("{}: {}; loading its files again", context_.config.name, changed);
    router_.files_changed();
    reset();
  }
  co_await prepare();
  co_await program_.load();
  attempt.phases.end("prepare");
}

void Launcher::reset() {
  for (const auto& instance : context_.instances.all()) instance->kill();
  program_.forget_regions();
  snapshots_.release_baseline();
  regions_.reset();
  context_.placement->clear();
  hashing_ = {};
  stamps_.reset();
  if (inputs_.incomplete()) snapshots_.forget();
  inputs_.reset();
  why_no_copy_.clear();
  canary_.reset();
  canary_failures_ = 0;
}

void Launcher::observe(ObservedState& seen) const {
  seen.has_reference = canary_.has_value();
  seen.lacks_snapshot = lacks_snapshot();
  seen.shares_slabs = context_.slab_bytes.total() > 0;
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
    missing.push_back(formatted("running without the {} route: {}",
                                route == Route::kParked ? "parked spare" : to_string(route), why));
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
  if (route == Route::kSnapshot && !why_no_copy_.empty()) return why_no_copy_;
  const bool unwanted = (route == Route::kStandby && context_.config.standby == 0) ||
                        (route == Route::kParked && context_.config.parked == 0);
  if (std::string why = inputs_.why_settled(); !why.empty() && route != Route::kCold && !unwanted) return why;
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
          {"inputs", inputs_.serialize()},
          {"why_no_copy", why_no_copy_},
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
  inputs_.inherit(saved.value("inputs", Json()));
  why_no_copy_ = saved.value("why_no_copy", "");
  hashing_ = Job(hash_large_files());
  canary_may_change_ = !context_.config.command || inputs_.saves_state();
  inherited_at_ = Clock::now();
  why_no_criu_ = saved.at("why_no_criu");
  why_no_checkpoint_ = saved.at("why_no_checkpoint");
  saved.at("usual_readiness").get_to(context_.usual_readiness);
  saved.at("times").get_to(times_);
}

}  // namespace stoker
