#pragma once

#include <memory>
#include <string>
#include <vector>

#include "supervisor/instance/process_instance.h"

namespace stoker {

// A second placement for a worker, made ready while the worker serves from its first. Destroying it undoes it.
class LiveMove {
 public:
  virtual ~LiveMove() = default;

  virtual Task<> make_regions(Phases& phases) = 0;
  virtual std::shared_ptr<ProcessInstance> make_instance() = 0;
  // Copies what the running requests and later ones can use, until little is left behind.
  virtual Task<> catch_up(Phases& phases) = 0;
  // New instances belong there from now on. Throws an Error, and changes nothing, if the requests could not go on
  // there.
  virtual void commit() = 0;
};

// The tuning that was made for a worker, and when.
struct TuningFile {
  std::string text;
  WallClock::time_point written;
};

// How the built-in engine, or a command, is started, and what it needs of a device. It outlives its instances.
class Program {
 public:
  explicit Program(WorkerContext& context) : context_(context) {}
  Program(Program&&) = delete;
  virtual ~Program() = default;

  // Finds the model or program, and chooses the device, but takes no memory there. All else needs it.
  virtual Task<> prepare() = 0;
  virtual std::vector<fs::path> files() const = 0;
  // Begins to fill the regions that are missing, where that is not left to the instances.
  virtual Task<> load() { co_return; }
  virtual std::shared_ptr<ProcessInstance> make_instance(Instance::Role role) = 0;

  // What a snapshot must agree with, and what it must carry to a supervisor that has never run this worker.
  virtual Identity identity() const = 0;
  virtual void save(SnapshotInfo& info) const = 0;
  virtual void adopt(const SnapshotInfo& info) = 0;
  // A snapshot from before it was written, with other tuning, is stale.
  virtual TuningFile tuning() const { return {}; }

  // What is needed of a device's memory at the least; 0 where that is not known.
  struct Footprint {
    uint64_t regions = 0;
    uint64_t instance = 0;  // beyond the regions
    uint64_t replicas = 0;  // all the instances that must fit
  };
  // `place` is, or would be, the worker's device of that index.
  virtual Footprint footprint(const Place& place, size_t device) const = 0;
  Footprint footprint_on(size_t device) const { return footprint(context_.devices().at(device), device); }
  // The parts of a region that hold something, while no request is running.
  virtual std::vector<Extent> used_parts(const RegionHandle& region) const { return {{0, region.bytes}}; }
  // Empty if it can move there.
  virtual std::string why_no_move(const Devices& targets) const = 0;
  // Whether its processes cannot be brought there, so that only a new version can serve from there.
  virtual bool must_start_anew_on(const Devices& /*targets*/) const { return false; }
  // Null if it has to stand still while it moves.
  virtual std::unique_ptr<LiveMove> begin_live_move(const std::shared_ptr<Placement>& /*target*/) { return nullptr; }
  // Whether all that the region holds can be computed again. Then shrink_cache() keeps its most recently used bytes.
  virtual bool is_cache(const std::string& /*region*/) const { return false; }
  virtual void shrink_cache(uint64_t /*bytes*/) {}
  // Forgets what the writable regions hold, as far as it can be computed again.
  virtual void empty_cache(bool /*corrupt*/) {}
  // Every instance has been killed, and the regions are about to go.
  virtual void forget_regions() {}

  virtual void describe(Json& status) const = 0;
  // For an exec of the supervisor. inherit() takes the place of prepare(), once the placement has been inherited.
  virtual Json serialize() const = 0;
  virtual void inherit(const Json& saved) = 0;

  // Parks other workers on its devices until that much is free, or no more can be had.
  Task<Reservation> make_room(DeviceBytes bytes);
  // Whether one more instance can run beside those that there are.
  Task<bool> has_room();

 protected:
  // Sets the placement from the worker's keys. Throws a bad-input Error if this host lacks what they ask for.
  Task<> choose_device(bool prefer_gpu);
  // The part of an Identity that every kind of worker has.
  Identity common_identity() const;

  WorkerContext& context_;
};

}  // namespace stoker
