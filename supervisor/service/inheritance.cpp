// What a Worker and its Launcher leave to the next supervisor.

#include "base/json.h"
#include "supervisor/service/worker.h"

namespace stoker {

void Worker::freeze(bool frozen) {
  frozen_ = frozen;
  if (frozen) chore_ = {};
  changed_.notify_all();
}

std::string Worker::why_unsettled() const {
  const bool steady = running() ? state_ == WorkerState::kReady || state_ == WorkerState::kParked : !closing_.running();
  if (!steady) return formatted("{} is {}", config().name, to_string(state_));
  const auto in_place = [](const auto& instance) { return instance->can_be_bequeathed(); };
  const auto done = [](const Job& job) { return !job.running(); };
  if (operations_ == 0 && std::ranges::all_of(fills_, done) && lost_.empty() &&
      std::ranges::all_of(crew_.all(), in_place))
    return "";
  return formatted("{} has an instance that is starting or ending", config().name);
}

Json Worker::bequeath(const KeepFd& keep) const {
  Json saved{{"name", config().name},         {"state", to_string(state_)},
             {"failure", last_failure_},      {"replicas", config().replicas},
             {"moved_to", context_.moved_to}, {"last_recovery", last_recovery_ ? *last_recovery_ : Json()}};
  if (!running()) return saved;
  saved["site"] = stoker::bequeath(site(), keep);
  saved["resting_counted"] = resting_processes_ != nullptr;
  saved["runtime"] = runtime_->bequeath();
  saved["launcher"] = launcher_.bequeath();
  saved["instances"] = Json::array();
  for (const auto& instance : crew_.all()) saved["instances"].push_back(instance->bequeath(keep));
  return saved;
}

void Worker::inherit(const Json& saved, const TakeFd& take) {
  context_.config.replicas = saved.at("replicas");
  context_.moved_to = saved.at("moved_to");
  if (!saved.at("last_recovery").is_null()) last_recovery_ = std::make_shared<Json>(saved["last_recovery"]);
  const std::string state = saved.at("state");
  if (state == to_string(WorkerState::kStopped)) return;
  fire(WorkerEvent::kStart);
  if (state == to_string(WorkerState::kFailed)) {
    last_failure_ = saved.at("failure");
    return fire(WorkerEvent::kGiveUp);
  }

  stoker::inherit(*context_.site, context_.host, saved.at("site"), take);
  EventLoop::current().post([site = context_.site] { site->parked.pin(); });
  runtime_->inherit(saved.at("runtime"));
  launcher_.inherit(saved.at("launcher"));
  for (const Json& each : saved.at("instances")) {
    Claim claim = crew_.add(runtime_->inherit_instance(each, take));
    if (claim->role == Instance::Role::kActive) claim->enlist();
    claim.release();
  }
  promoted_at_ = inherited_at_ = Clock::now();
  fire(WorkerEvent::kUp);
  if (state != to_string(WorkerState::kParked)) return;
  fire(WorkerEvent::kPark);
  fire(WorkerEvent::kRest);
  if (saved.at("resting_counted")) tasks_.spawn(count_resting_processes());
}

std::vector<const Sandbox*> Worker::sandboxes() const {
  std::vector<const Sandbox*> found;
  for (const auto& instance : crew_.all()) found.push_back(instance->sandbox());
  return found;
}

Task<> Worker::resume(Exchange& exchange, const Json& saved) {
  const Gate::Pass pass = co_await gate_.enter(Clock::now(), config().hold_timeout);
  co_await runtime_->resume(exchange, saved);
}

// The snapshot is left out: the next supervisor finds it again, or finds it stale and takes another.
Json Launcher::bequeath() const {
  Json saved{{"stamps", stamps_.value()},
             {"canary", canary_.value()},
             {"why_no_criu", why_no_criu_},
             {"why_no_checkpoint", why_no_checkpoint_},
             {"times_us", Json::object()}};
  for (const auto& [route, time] : times_) {
    saved["times_us"][std::string(to_string(route))] =
        std::chrono::duration_cast<std::chrono::microseconds>(time).count();
  }
  return saved;
}

void Launcher::inherit(const Json& saved) {
  stamps_ = saved.at("stamps").get<Stamps>();
  canary_ = saved.at("canary").get<std::string>();
  canary_may_change_ = !context_.config.command;
  why_no_criu_ = saved.at("why_no_criu");
  why_no_checkpoint_ = saved.at("why_no_checkpoint");
  for (const auto& [route, time] : saved.at("times_us").items()) {
    times_[parse_routes(route).at(0)] = std::chrono::microseconds(time.get<int64_t>());
  }
}

}  // namespace stoker
