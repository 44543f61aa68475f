#include "tests/supervisor/service/simulated_version.h"

#include "base/json.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;
using Role = Instance::Role;

constexpr int kRegionsSize = 4;

SimulatedInstance& simulated(const Claim& claim) { return static_cast<SimulatedInstance&>(*claim); }

}  // namespace

// The built-in engine moves live, and a command at rest.
class SimulatedMove : public Move {
 public:
  SimulatedMove(SimulatedVersion& version, std::string target) : version_(version), target_(std::move(target)) {
    ++version_.host_.moves;
  }
  ~SimulatedMove() override { --version_.host_.moves; }

  Task<bool> can_wake_there() override {
    co_await version_.host_.step();
    co_return !version_.host_.one_in(3);
  }

  Task<> copy_while_serving(Phases& /*phases*/) override { return version_.host_.step(); }
  bool live() const override { return !version_.config.command; }

  Task<> copy_the_rest(Phases& /*phases*/) override {
    version_.host_.check(live() || version_.instances.serving() == 0, "a command stands still while it is copied");
    return version_.host_.step();
  }

  Task<Claim> start_replica(Attempt& /*attempt*/) override {
    const bool rouse = !live() && !version_.instances.in_place(Role::kResting).empty();
    Task<Claim> starting =
        rouse ? version_.take_spare(Role::kResting) : version_.start(Role::kActive, version_.snapshot);
    Claim claim = co_await starting;
    simulated(claim).device = target_;
    co_return claim;
  }

  Json commit() override {
    Json ends{{"from", version_.device()}, {"to", target_}};
    version_.moved_to = {target_};
    return ends;
  }

 private:
  SimulatedVersion& version_;
  std::string target_;
};

Task<> SimulatedHost::step() {
  co_await sleep_for(random() % 8 * 10ms);
  if (stormy && one_in(25)) fail("injected: a failure");
  if (!stormy || !one_in(60)) co_return;
  co_await sleep_for(60s);
  fail("injected: a time-out");
}

void SimulatedHost::check(bool holds, std::string_view promise) {
  if (!holds && broken_promise.empty()) broken_promise = promise;
}

int SimulatedHost::used_memory() const {
  int used = 0;
  for (const SimulatedVersion* version : versions) {
    used += version->regions == SimulatedVersion::Regions::kResident ? kRegionsSize : 0;
    for (const auto& each : version->instances.all())
      used += each->state() != Instance::State::kGone && !each->suspended();
  }
  return used;
}

SimulatedInstance::SimulatedInstance(SimulatedHost& host, SimulatedVersion& version, Role initial_role)
    : Instance(initial_role), device(version.device()), host_(host), version_(version) {
  pid_ = ++host.last_pid;
}

void SimulatedInstance::enlist() {
  host_.check(alive() && !suspended(), "only a running instance gets requests");
  version_.snapshot = snapshot;
}

Task<> SimulatedInstance::withdraw(Instant deadline) {
  co_await until(State::kDead, std::min(deadline, after(host_.one_in(5) ? 1h : 30ms)));
}

Task<> SimulatedInstance::rest() {
  set_state(State::kSuspended);
  co_await host_.step();
  if (!alive()) fail("injected: a death");
}

Task<> SimulatedInstance::end_gracefully() {
  set_state(State::kEnding);
  co_await until(State::kDead, after(host_.one_in(5) ? 10s : 20ms));
  kill();
}

void SimulatedInstance::kill() {
  set_state(State::kEnding);
  crash();
}

void SimulatedInstance::crash() {
  if (!alive()) return;
  death_ = {.noticed = Clock::now(),
            .planned = state() == State::kEnding,
            .was_serving = state() == State::kReady && role == Role::kActive,
            .cause = "injected: a death"};
  set_state(State::kDead);
  reaping_ = Job(be_reaped());
}

Task<> SimulatedInstance::be_reaped() {
  co_await sleep_for(host_.random() % 4 * 40ms);
  set_state(State::kGone);
}

SimulatedVersion::SimulatedVersion(SimulatedHost& host, const WorkerConfig& initial, Gate& gate)
    : Version(initial), host_(host), gate_(gate) {
  host_.versions.insert(this);
}

SimulatedVersion::~SimulatedVersion() {
  host_.check(living().empty() && regions == Regions::kNone, "a version that is dropped has no instance or region");
  host_.versions.erase(this);
  instances.clear();
}

std::vector<SimulatedInstance*> SimulatedVersion::living() const {
  std::vector<SimulatedInstance*> found;
  for (const auto& each : instances.all()) {
    if (each->alive()) found.push_back(static_cast<SimulatedInstance*>(each.get()));
  }
  return found;
}

Task<> SimulatedVersion::prepare() {
  if (files) co_return;
  co_await host_.step();
  files = host_.files;
}

Task<std::string> SimulatedVersion::changed_file() {
  co_await sleep_for(host_.random() % 3 * 1ms);
  co_return files&& files != host_.files ? "injected: a file has changed" : "";
}

Task<> SimulatedVersion::load(const Attempt& attempt) {
  const std::string changed = co_await changed_file();
  if (!changed.empty()) {
    const bool recovering = attempt.cause != Attempt::Cause::kRestart && attempt.cause != Attempt::Cause::kUpkeep;
    if (!recovering || instances.serving() > 0) fail_input("{}", changed);
    release_requests();
    reset();
  }
  co_await prepare();
  host_.check(regions != Regions::kEvicted, "no instance starts while its regions are parked");
  if (regions == Regions::kNone && host_.used_memory() + kRegionsSize > host_.memory) fail("injected: out of memory");
  regions = Regions::kResident;
}

Task<Claim> SimulatedVersion::start(Role role, std::string from) {
  if (host_.used_memory() >= host_.memory) fail("injected: out of memory");
  Claim claim = instances.add(std::make_shared<SimulatedInstance>(host_, *this, role));
  simulated(claim).snapshot = std::move(from);
  co_await host_.step();
  if (host_.files_broken || config.engine.max_sequences == kBrokenConfig) {
    if (host_.one_in(3)) co_await sleep_for(config.start_timeout);
    fail("injected: it cannot start");
  }
  co_await host_.step();
  if (!claim->alive()) fail("injected: a death");
  has_reference_ = true;
  if (role == Role::kParked) claim->set_state(Instance::State::kSuspended);
  co_return claim;
}

Task<Claim> SimulatedVersion::take_spare(Role spare) {
  Claim claim(instances.in_place(spare).front());
  claim->role = Role::kActive;
  if (!claim->suspended()) co_return claim;
  co_await host_.step();
  if (!claim->alive()) fail("injected: a death");
  claim->set_state(Instance::State::kStarting);
  simulated(claim).device = device();
  co_return claim;
}

Task<Claim> SimulatedVersion::bring_up(Role role, Attempt& attempt) {
  for (const Role spare : {Role::kResting, Role::kStandby, Role::kParked}) {
    const bool restarting = attempt.cause == Attempt::Cause::kRestart;
    if (role != Role::kActive || !attempt.only_snapshot.empty() || (restarting && spare == Role::kResting)) continue;
    if (!instances.in_place(spare).empty()) co_return co_await take_spare(spare);
  }
  co_await load(attempt);
  const std::string from = attempt.only_snapshot.empty() ? snapshot : attempt.only_snapshot;
  co_return co_await start(role, from);
}

Task<Json> SimulatedVersion::take_snapshot(bool /*anew*/) {
  const Attempt attempt;
  co_await load(attempt);
  co_await start(Role::kDonor, snapshot);
  has_snapshot = true;
  co_return Json();
}

void SimulatedVersion::reset() {
  for (SimulatedInstance* instance : living()) instance->kill();
  regions = Regions::kNone;
  files.reset();
  has_reference_ = false;
}

void SimulatedVersion::observe(ObservedState& seen) const {
  seen.has_reference = has_reference_;
  seen.lacks_snapshot = !has_snapshot;
  seen.can_checkpoint = true;
}

Task<bool> SimulatedVersion::has_room_beside(Version& other) {
  co_await sleep_for(1ms);
  // A parked version may wake meanwhile.
  const int waking = static_cast<SimulatedVersion&>(other).regions == Regions::kResident ? 0 : kRegionsSize + 1;
  host_.refused_room = host_.used_memory() + 1 + (&other == this ? 0 : kRegionsSize + waking) > host_.memory;
  co_return !host_.refused_room;
}

Task<bool> SimulatedVersion::find_room(bool /*may_park*/) {
  co_await sleep_for(1ms);
  co_return false;
}

Task<> SimulatedVersion::save(Part part) {
  host_.check(part == Part::kReadOnly || instances.serving() == 0, "no replica writes to a region that is being saved");
  return host_.step();
}

Task<uint64_t> SimulatedVersion::evict() {
  if (regions == Regions::kResident) regions = Regions::kEvicted;
  co_await instances.until_dead_are_gone();
  co_return kRegionsSize;
}

Task<bool> SimulatedVersion::bring_back(std::function<bool(const std::string&)> keep_waiting) {
  while (regions == Regions::kEvicted) {
    co_await sleep_for(100ms);
    const bool neighbour_has_it = host_.stormy && host_.one_in(3);
    if (!neighbour_has_it && host_.used_memory() + kRegionsSize < host_.memory) break;
    if (!keep_waiting("injected: no room")) co_return false;
    co_await sleep_for(5s);
  }
  if (regions == Regions::kEvicted) regions = Regions::kResident;
  co_return true;
}

Json SimulatedVersion::last_load() const { return Json::object(); }

Task<std::unique_ptr<Move>> SimulatedVersion::plan_move(std::vector<std::string> devices, bool /*force*/) {
  co_await host_.step();
  co_return std::make_unique<SimulatedMove>(*this, devices.front());
}

Task<Json> SimulatedVersion::serve(Exchange& /*exchange*/, Instant /*arrived*/, Json /*journal*/) {
  throw std::logic_error("a simulated request has no exchange, and calls work()");
}

Task<bool> SimulatedVersion::work(Duration time) {
  const Instant arrived = Clock::now();
  const uint64_t releases = releases_;
  do {
    const bool released = co_await released_.until([this, releases] { return releases_ != releases; }, after(time));
    if (released) co_return false;
    time = 1s;
    gate_.check_hold(arrived, config.hold_timeout);
  } while (instances.serving() == 0);
  ++answered_;
  co_return true;
}

void SimulatedVersion::release_requests() {
  ++releases_;
  released_.notify_all();
}

}  // namespace stoker
