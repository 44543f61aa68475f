// How a Worker keeps the numbers of its replicas and spares right.

#include "base/finally.h"
#include "base/json.h"
#include "supervisor/process/procfs.h"
#include "supervisor/service/worker.h"

namespace stoker {
namespace {

using Cause = Attempt::Cause;
using Role = Instance::Role;

// A replica that has served this long, or has done any work, was not in a crash loop.
constexpr Duration kStableAfter = std::chrono::seconds(10);

// What has never worked is not tried for long: someone is waiting to hear why.
constexpr int kRetriesOfFirstStart = 2;
constexpr int kSnapshotTries = 3;

}  // namespace

void Worker::on_death(const std::shared_ptr<Instance>& instance) {
  changed_.notify_all();
  gate_.changed().notify_all();
  if (!instance->in_place || instance->role != Role::kActive || !running()) return;
  if (!instance->death().planned) {
    const bool worked = std::exchange(progress_at_failure_, runtime_->progress()) != runtime_->progress();
    if (worked || Clock::now() - promoted_at_ > kStableAfter) failures_ = 0;
    if (lost_.empty() && fills_.empty()) ++failures_;  // replicas that die together count once
    last_failure_ = instance->describe_death();
    lost_.push_back(instance);
  }
  if (serving() == 0) fire(WorkerEvent::kDown);
}

Task<> Worker::reconcile() {
  while (running()) {
    fills_.remove_if([](const Job& job) { return !job.running(); });
    if (state_ == WorkerState::kParked && wanted()) fire(WorkerEvent::kWake);
    if (!in_parking(state_)) keep_numbers();
    co_await changed_.wait(park_if_idle());
  }
}

void Worker::keep_numbers() {
  // The first instance goes alone: the others use its tuning, its canary and its snapshot.
  const size_t wanted = launcher_.has_reference() && state_ != WorkerState::kStarting ? config().replicas : 1;
  while (!paused_ && serving() + fills_.size() < wanted) {
    fills_.emplace_back(replace(lost_.empty() ? nullptr : lost_.front()));
    if (!lost_.empty()) lost_.pop_front();
  }
  lost_.clear();
  trim(Role::kActive, config().replicas);
  trim(Role::kStandby, config().standby);
  trim(Role::kParked, config().parked);
  if (state_ != WorkerState::kReady || !fills_.empty() || paused_) return;
  trim(Role::kResting, 0);
  if (chore_.running() || frozen_) return;
  if (const std::optional<Chore> chore = next_chore()) chore_ = Job(do_chore(*chore));
}

void Worker::trim(Role role, int wanted) {
  const std::vector<std::shared_ptr<Instance>> present = crew_.in_place(role);
  for (size_t i = wanted; i < present.size(); ++i) tasks_.spawn(retire(Claim(present[i])));
  if (std::cmp_greater(present.size(), wanted)) changed_.notify_all();
}

// Adds a replica, in place of `lost` if there is one.
Task<> Worker::replace(std::shared_ptr<Instance> lost) {
  Attempt attempt(serving() == 0 ? Cause::kStart : Cause::kScale);
  if (lost) {
    attempt = Attempt(Cause::kDeath, lost->pid(), lost->death().noticed);
    attempt.phases.end("notice");
    if (out_of_tries(attempt) || (failures_ > 1 && !standby_waits())) co_await explain_death(lost);
  }
  co_await fill(std::move(attempt));
}

Task<> Worker::fill(Attempt attempt) {
  const Finally notify([this] { changed_.notify_all(); });
  while (true) {
    if (out_of_tries(attempt)) fire(WorkerEvent::kGiveUp);
    if (!running()) break;
    co_await back_off(attempt.phases);
    bool hopeless = false;
    try {
      attempt.skipped.clear();
      Claim claim = co_await obtain("", attempt);
      promote(std::move(claim), attempt);
      co_return;
    } catch (const Error& error) {
      last_failure_ = error.what();
      hopeless = error.kind() == Error::Kind::kBadInput;
    }
    context_.turn = {};
    const bool moved = co_await leave_lost_gpu();
    if (moved) continue;
    failures_ = (hopeless ? std::max(failures_, config().restart_limit) : failures_) + 1;
    if (!out_of_tries(attempt) || serving() > 0) {
      log_warning("{}: cannot start an instance: {}", config().name, last_failure_);
    }
    if (!out_of_tries(attempt)) co_await make_room_after_failure();
  }
  if (state_ != WorkerState::kFailed) co_return;
  // `stoker serve` ends with this very message if its worker has never served.
  const bool said_at_exit = context_.host.config.file.empty() && !last_recovery_;
  context_.host.events.record(config().name, "failed", said_at_exit ? std::nullopt : std::optional(LogLevel::kError),
                              "failed: " + last_failure_, to_json(attempt));
}

// A death is noticed before its exit status is known. Where there will be a wait anyway, there is time to learn it.
Task<> Worker::explain_death(std::shared_ptr<Instance> lost) {
  co_await lost->until_exited(after(std::chrono::seconds(1)));
  last_failure_ = lost->describe_death();
}

bool Worker::out_of_tries(const Attempt& attempt) const {
  return failures_ > config().restart_limit || (attempt.cause == Cause::kStart && failures_ > kRetriesOfFirstStart);
}

Task<> Worker::back_off(Phases& phases) {
  const Duration wait = backoff(failures_, config().restart_backoff);
  if (wait == Duration::zero() || standby_waits()) co_return;
  fire(WorkerEvent::kWait);
  co_await sleep_for(wait);
  phases.end("backoff");
  fire(WorkerEvent::kRetry);
}

Task<Claim> Worker::obtain(std::string snapshot_id, Attempt& attempt) {
  if (!snapshot_id.empty()) return launcher_.bring_up_from(std::move(snapshot_id), attempt);
  // After a death, clients come first, and a missing snapshot is taken afterwards.
  return launcher_.bring_up(Role::kActive, attempt, state_ == WorkerState::kStarting || paused_);
}

void Worker::promote(Claim claim, Attempt& attempt) {
  if (!running()) fail("{}", refusal());
  if (!claim->alive()) fail("{}", claim->describe_death());
  const pid_t pid = claim->pid();
  claim->enlist();
  claim.release();
  attempt.phases.end("hand_over");
  promoted_at_ = Clock::now();
  context_.turn = {};
  if (attempt.cause == Cause::kWake) wake_time_ = attempt.phases.total() - attempt.phases.list().front().second;
  if (attempt.cause != Cause::kDeath) failures_ = 0;
  fire(WorkerEvent::kUp);
  record_promotion(pid, attempt);

  // Memory may have come free, so what failed is worth another try.
  for (auto& [chore, setbacks] : setbacks_) {
    setbacks.count = chore == Chore::kSnapshot ? std::min(setbacks.count, kSnapshotTries - 1) : 0;
  }
}

void Worker::record_promotion(pid_t pid, const Attempt& attempt) {
  const bool recovery = attempt.cause == Cause::kDeath;
  const bool wrote_snapshot = attempt.route == Route::kCold && !attempt.snapshot.empty();
  const std::string message = formatted("pid {} is serving on {}, by the {} route{}, after {}", pid, context_.device(),
                                        to_string(attempt.route), wrote_snapshot ? " and its new snapshot" : "",
                                        format_duration(attempt.phases.total()));
  Json details = to_json(attempt);
  details["pid"] = pid;
  if (attempt.cause == Cause::kWake) {
    const ParkedRegions::Load& load = site().parked.last_load();
    details["regions"] = {{"bytes", load.bytes}, {"ms", to_ms(load.time)}};
    ++moves_["wakes"];
  }
  context_.host.events.record(config().name, recovery ? "recovery" : "ready", LogLevel::kInfo, message, details);
  if (attempt.cause == Cause::kScale) return;
  details["time"] = format_time(WallClock::now());
  last_recovery_ = std::make_shared<Json>(std::move(details));
  if (!recovery) return;
  ++recoveries_[attempt.route];
  for (const auto& [phase, time] : attempt.phases.list()) recovery_time_[attempt.route][phase] += time;
}

Task<> Worker::retire(Claim claim) {
  claim->leaving = true;
  if (claim->role != Role::kActive) co_return;
  co_await claim->withdraw();
  co_await claim->end_gracefully();
}

std::optional<Worker::Chore> Worker::next_chore() const {
  const auto may_try = [this](Chore chore, int tries) {
    return !setbacks_.contains(chore) || setbacks_.at(chore).count < tries;
  };
  const auto lacks = [this](Role role, int wanted) { return std::cmp_less(crew_.in_place(role).size(), wanted); };
  const int spare_tries = config().restart_limit + 1;
  if (lacks(Role::kStandby, config().standby) && may_try(Chore::kStandby, spare_tries)) return Chore::kStandby;
  if (launcher_.lacks_snapshot() && may_try(Chore::kSnapshot, kSnapshotTries)) return Chore::kSnapshot;
  if (lacks(Role::kParked, config().parked) && launcher_.why_impossible(Route::kParked).empty() &&
      may_try(Chore::kParked, spare_tries)) {
    return Chore::kParked;
  }
  return std::nullopt;
}

Task<> Worker::do_chore(Chore chore) {
  const Finally notify([this] { changed_.notify_all(); });
  co_await crew_.until_dead_are_gone();
  const std::string_view what = chore == Chore::kSnapshot  ? "snapshot"
                                : chore == Chore::kStandby ? "standby"
                                                           : "parked spare";
  try {
    if (chore == Chore::kSnapshot) {
      co_await launcher_.ensure_snapshot();
    } else {
      Attempt attempt;
      Claim spare = co_await launcher_.bring_up(chore == Chore::kStandby ? Role::kStandby : Role::kParked, attempt);
      log_info("{}: pid {} is a {}, by the {} route, after {}", config().name, spare->pid(), what,
               to_string(attempt.route), format_duration(attempt.phases.total()));
      spare->resting_bytes = anonymous_bytes(spare->pids());
      spare.release();
    }
    setbacks_.erase(chore);
    co_return;
  } catch (const Error& error) {
    Setbacks& setbacks = setbacks_[chore];
    setbacks.count = error.kind() == Error::Kind::kBadInput ? std::numeric_limits<int>::max() : setbacks.count + 1;
    if (std::exchange(setbacks.last, error.what()) != error.what()) {
      context_.host.events.record(config().name, chore == Chore::kSnapshot ? "snapshot_failed" : "spare_failed",
                                  LogLevel::kWarning, formatted("cannot make a {}: {}", what, error.what()));
    }
  }
  if (next_chore() == chore) co_await sleep_for(backoff(setbacks_[chore].count + 1, config().restart_backoff));
}

}  // namespace stoker
