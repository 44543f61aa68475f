#pragma once

#include <random>
#include <set>

#include "supervisor/async/job.h"
#include "supervisor/service/version.h"

// Versions and instances without processes. Each of their steps takes a random time, and may fail or time out.

namespace stoker {

class SimulatedInstance;
class SimulatedVersion;

// The host that the simulated versions run on.
struct SimulatedHost {
  explicit SimulatedHost(uint32_t seed) : random(seed) {}

  bool one_in(uint32_t count) { return random() % count == 0; }
  // A step that takes some time. While `stormy`, it may throw an Error, at once or after a time-out.
  Task<> step();
  void check(bool holds, std::string_view promise);
  int used_memory() const;

  std::mt19937 random;
  bool stormy = true;
  int memory = 0;             // a version's regions take 4, and each running instance 1
  int files = 0;              // grows with each edit
  bool files_broken = false;  // no instance can start from them
  bool refused_room = false;  // the last answer of has_room_beside()
  int moves = 0;              // under way
  pid_t last_pid = 0;
  std::set<SimulatedVersion*> versions;
  std::string broken_promise;  // the first
};

// A config's `max_sequences` tells it from the others. With this one, no instance can start.
inline constexpr int kBrokenConfig = 13;

class SimulatedInstance : public Instance {
 public:
  SimulatedInstance(SimulatedHost& host, SimulatedVersion& version, Role role);

  void enlist() override;
  Task<> withdraw(Instant deadline) override;
  Task<> rest() override;
  Task<> end_gracefully() override;
  void kill() override;
  std::vector<std::string> last_lines() const override { return {}; }

  void crash();

  std::string snapshot;  // that it is a copy of
  std::string device;

 private:
  Task<> be_reaped();

  SimulatedHost& host_;
  SimulatedVersion& version_;
  Job reaping_;
};

class SimulatedVersion : public Version, Routes, Memory, Router {
 public:
  SimulatedVersion(SimulatedHost& host, const WorkerConfig& initial, Gate& gate);
  ~SimulatedVersion() override;

  Routes& routes() override { return *this; }
  Memory& memory() override { return *this; }
  Router& router() override { return *this; }
  std::string device() const override { return moved_to.empty() ? "here" : moved_to.front(); }

  // Takes that long on a replica. False if it was released first.
  Task<bool> work(Duration time);
  std::vector<SimulatedInstance*> living() const;

  enum class Regions : uint8_t { kNone, kResident, kEvicted };
  Regions regions = Regions::kNone;
  std::optional<int> files;  // that it has read
  std::string snapshot;      // the one that `snapshot restore` has chosen
  bool has_snapshot = false;

 private:
  friend class SimulatedMove;

  Task<> prepare() override;
  Task<std::string> changed_file() override;
  Task<Claim> bring_up(Instance::Role role, Attempt& attempt) override;
  Task<Json> take_snapshot(bool anew) override;
  void reset() override;
  void observe(ObservedState& seen) const override;

  Task<bool> has_room_beside(Version& other) override;
  Task<bool> find_room(bool may_park) override;
  void end_reservation() override {}
  void cancel() override {}
  Task<> save(Part part) override;
  Task<uint64_t> evict() override;
  Task<bool> bring_back(std::function<bool(const std::string&)> keep_waiting) override;
  Json last_load() const override;
  Task<std::unique_ptr<Move>> plan_move(std::vector<std::string> devices, bool force) override;

  Task<Json> serve(Exchange& exchange, Instant arrived, Json journal) override;
  void release_requests() override;
  uint64_t progress() const override { return answered_; }

  Task<> load(const Attempt& attempt);
  Task<Claim> start(Instance::Role role, std::string from);
  Task<Claim> take_spare(Instance::Role spare);

  SimulatedHost& host_;
  Gate& gate_;
  bool has_reference_ = false;
  uint64_t answered_ = 0;
  uint64_t releases_ = 0;
  Condition released_;
};

}  // namespace stoker
