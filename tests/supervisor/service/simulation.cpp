#include "tests/supervisor/service/simulation.h"

#include "base/json.h"
#include "base/text.h"
#include "supervisor/async/loop.h"
#include "supervisor/service/controller.h"
#include "tests/supervisor/service/simulated_version.h"
#include "tests/supervisor/service/virtual_loop.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;

constexpr int kEventsInAStorm = 24;

WorkerConfig random_config(SimulatedHost& host) {
  WorkerConfig config{.name = "w", .replicas = 1 + host.one_in(3), .standby = host.one_in(2), .parked = host.one_in(4)};
  if (host.one_in(2)) config.command.emplace();
  if (host.one_in(4)) config.park_after = 300ms;
  config.restart_limit = 3;
  return config;
}

Surroundings simulated_surroundings(SimulatedHost& host) {
  return {.make_version = [&host](const WorkerConfig& config,
                                  Gate& gate) { return std::make_shared<SimulatedVersion>(host, config, gate); },
          .record = [](std::string_view, LogLevel, const std::string&, const Json&) {},
          .drain_timeout = [] { return 30s; }};
}

template <typename T>
Task<> without_result(Task<T> task) {
  co_await task;
}

class Simulation : Controller {
 public:
  Simulation(SimulatedHost& host, SimulationResult& result)
      : Controller(random_config(host), simulated_surroundings(host)), host_(host), result_(result), file_(config()) {}

  void run() {
    host_.memory = host_.one_in(2) ? 100 : 9;  // the small card holds one version with its spares, and not two
    give("start", start());
    const uint32_t rarity = 2U << (host_.random() % 6);
    while (events_ < kEventsInAStorm) {
      run_virtually(host_.one_in(4) ? 40s : 400ms, [this, rarity] {
        check_promises();
        if (events_ < kEventsInAStorm && host_.one_in(rarity)) inject();
      });
      inject();
    }
    host_.stormy = false;
    settle();
    check_newest_commands_hold();
    check_mending();
    check_nothing_is_left();
  }

 private:
  using Role = Instance::Role;

  SimulatedVersion& current() const { return static_cast<SimulatedVersion&>(*service_.current); }
  const ServiceState& known() const { return service_.state; }

  void settle() {
    run_virtually(3h, [this] { check_promises(); });
    host_.check(unanswered_.empty(),
                formatted("every command and request gets an answer; not {}, while it is {}",
                          join({unanswered_.begin(), unanswered_.end()}, ", "), to_string(state())));
  }

  void inject() {
    ++events_;
    switch (host_.random() % 16) {
      case 0:
        return give("start", start());
      case 1:
        return give("stop", stop());
      case 2:
        return give("scale", scale(1 + host_.one_in(2)));
      case 3:
        return give("restart", restart("", host_.one_in(3)));
      case 4:
        return give("restore", restart(std::to_string(events_)));
      case 5:
        file_.engine.max_sequences = host_.one_in(3) ? kBrokenConfig : events_ + kBrokenConfig;
        return give("reload", without_result(reload(file_, true)));
      case 6:
        ++host_.files;
        host_.files_broken = host_.one_in(3);
        return give("reload", without_result(reload(file_, true)));
      case 7:
        return host_.one_in(3) ? make_way() : give("park", park());
      case 8:
        return give("wake", wake());
      case 9:
        return give("migrate", migrate({std::to_string(events_)}, false));
      case 10:
        return give("snapshot", without_result(create_snapshot()));
      case 11:
      case 12:
        return give("request", request(host_.one_in(5) ? 100s : 100ms));
      default:
        return kill_one();
    }
  }

  // The neighbour that asks holds the device's reservation, which a command of this worker may be waiting for.
  void make_way() {
    const bool busy = !known().wanted.commands.empty();
    give("make way", park(Command::ParkCause::kRoom));
    host_.check(!busy || clients_.back().done(), "a neighbour never waits for another command");
  }

  void kill_one() {
    std::vector<SimulatedInstance*> living;
    for (const auto& version : service_.versions())
      std::ranges::copy(static_cast<SimulatedVersion&>(*version).living(), std::back_inserter(living));
    if (!living.empty()) living[host_.random() % living.size()]->crash();
  }

  // Runs it up to its first wait, so that commands take effect in the order in which they are given.
  void give(const std::string& name, Task<> command) {
    if (name == "stop") stopped_ = true;
    if (name == "start" || name == "restart" || name == "restore") stopped_ = false;
    unanswered_.insert(name);
    clients_.push_back(await_answer(name, std::move(command)));
    clients_.back().start();
  }

  Task<> await_answer(std::string name, Task<> command) {
    try {
      co_await command;
      ++result_.successes[name];
    } catch (const Error& error) {
      ++result_.failures[name];
      last_error_ = error.what();
      host_.check(last_error_.find("cannot follow") == std::string::npos, "no transition is illegal");
    }
    unanswered_.erase(unanswered_.find(name));
  }

  Task<> request(Duration time) {
    const Instant arrived = Clock::now();
    const std::function<Task<Json>(Router&)> serve = [this, time](Router& /*router*/) { return work(time); };
    try {
      Demand demand;
      for (Json released = true; released == true;) released = co_await admit(arrived, demand, serve);
    } catch (const HttpError& error) {
      host_.check(!known().wanted.running || error.code() == std::string_view("hold_timeout"),
                  "a worker that runs refuses no request");
      throw;
    }
  }

  Task<Json> work(Duration time) {
    const bool answered = co_await current().work(time);
    co_return !answered;
  }

  void check_promises() {
    ++result_.phases[static_cast<int>(known().phase)];
    check_replicas();
    for (const SimulatedVersion* version : host_.versions) {
      const bool outgoing = std::ranges::count(service_.outgoing, version, &std::shared_ptr<Version>::get) > 0;
      for (const SimulatedInstance* instance : version->living()) {
        if (!instance->in_place() || outgoing) continue;
        host_.check(version == &current(), "every replica and spare is of the current version");
        host_.check(instance->snapshot == version->snapshot, "every replica and spare is a copy of the same snapshot");
        host_.check(instance->suspended() || instance->device == version->device(),
                    "no instance stays on a device that it has left");
      }
    }
    host_.check(same_program(config(), current().config), "the current version runs the config that is in force");
  }

  void check_replicas() {
    const Instances::List before = std::exchange(replicas_, current().instances.in_place(Role::kActive));
    const auto was_ended = [this](const auto& each) {
      return std::ranges::count(replicas_, each) == 0 && (each->alive() || each->death().planned);
    };
    const auto is_new = [&before](const auto& each) { return std::ranges::count(before, each) == 0; };
    if (std::ranges::none_of(before, was_ended) || std::ranges::any_of(replicas_, is_new)) return;
    const bool unwanted = std::ssize(replicas_) >= known().wanted.replicas || !known().wanted.running ||
                          known().phase == Phase::kStopping;
    const bool asked_for = known().activity == Activity::kParking || known().activity == Activity::kMigrating;
    const bool no_room = known().activity == Activity::kRollingOut && host_.refused_room;
    host_.check(unwanted || asked_for || no_room, "no healthy replica is ended without a successor");
  }

  void check_newest_commands_hold() {
    host_.check(stopped_ == (state() == WorkerState::kStopped), "the newest of stop and start holds");
    host_.check(
        known().activity == Activity::kNone && service_.outgoing.empty() && !service_.candidate && host_.moves == 0,
        "no operation is left half done");
    const bool can_start = !host_.files_broken && config().engine.max_sequences != kBrokenConfig;
    const bool at_rest =
        state() == WorkerState::kParked || state() == WorkerState::kStopped || state() == WorkerState::kFailed;
    host_.check(at_rest || state() == WorkerState::kReady, "it does not stay on its way somewhere");
    if (at_rest) {
      host_.check(host_.used_memory() == 0, "a worker that is not serving holds no memory");
    } else if (can_start && current().files == host_.files) {
      check_numbers();
    }
  }

  void check_numbers() {
    const Instances& instances = current().instances;
    host_.check(std::cmp_equal(instances.serving(), known().wanted.replicas), "it has the replicas that are wanted");
    host_.check(std::ssize(instances.in_place(Role::kStandby)) == config().standby &&
                    std::ssize(instances.in_place(Role::kParked)) == config().parked && current().has_snapshot,
                "it has the spares and the snapshot that are wanted");
    host_.check(std::ssize(instances.all()) == known().wanted.replicas + config().standby + config().parked,
                "it has no other instance");
  }

  // Whatever has happened, good files and a good config bring it back.
  void check_mending() {
    ++host_.files;
    host_.files_broken = false;
    file_.engine.max_sequences = 1;
    file_.park_after = {};
    last_error_.clear();
    give("reload", without_result(reload(file_, true)));
    give("start", start());
    settle();
    host_.check(
        state() == WorkerState::kReady && config() == file_ && current().files == host_.files && last_error_.empty(),
        "a good reload brings the wanted version; " + last_error_);
    check_numbers();
  }

  void check_nothing_is_left() {
    give("stop", stop());
    settle();
    host_.check(host_.used_memory() == 0 && host_.versions.size() == 1 && current().instances.all().empty() &&
                    service_.endings.size() == 0,
                "a stop leaves nothing");
  }

  SimulatedHost& host_;
  SimulationResult& result_;
  WorkerConfig file_;
  int events_ = 0;
  std::multiset<std::string> unanswered_;
  Instances::List replicas_;  // at the last step
  bool stopped_ = false;
  std::string last_error_;
  std::list<Task<>> clients_;
};

}  // namespace

void simulate_controller(uint32_t seed, SimulationResult& result) {
  const EventLoop loop;
  SimulatedHost host(seed);
  Simulation simulation(host, result);
  try {
    simulation.run();
  } catch (const std::logic_error& error) {
    host.check(false, error.what());
  }
  result.broken_promise = host.broken_promise;
}

}  // namespace stoker
