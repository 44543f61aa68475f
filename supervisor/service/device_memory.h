#pragma once

#include "supervisor/service/launcher.h"

namespace stoker {

// The memory of a version that has real processes.
class DeviceMemory : public Memory {
 public:
  DeviceMemory(WorkerContext& context, Program& program, Launcher& launcher)
      : context_(context), program_(program), launcher_(launcher) {}

  Task<bool> has_room_beside(Version& other) override;
  Task<bool> find_room(bool may_park) override;
  void end_reservation() override { context_.reservation = {}; }
  void cancel() override;
  bool parks_to_snapshot() const override;
  Task<> save(Part part) override;
  Task<uint64_t> evict() override;
  Task<bool> bring_back(std::function<bool(const std::string&)> keep_waiting) override;
  Json last_load() const override;
  Task<std::unique_ptr<Move>> plan_move(std::vector<std::string> devices, bool force) override;  // in moves.cpp

  // Throws a bad-input Error that says why if the version cannot go there.
  Task<Devices> find_targets(std::vector<std::string> names, bool force);

  // What the regions and instances hold of one of its devices now.
  uint64_t bytes(size_t device) const;
  // Empty if the regions can be taken off the device.
  std::string why_no_parking() const;
  // Counts the checkpointed replicas against `park_memory`. They need a snapshot to fall back to.
  Task<> count_resting_processes();
  bool counts_resting_processes() const { return resting_processes_ != nullptr; }
  // Copies of the regions that a snapshot needs, in host memory.
  Task<std::vector<RegionHandle>> copy_regions();

 private:
  DeviceBytes bytes_to_wake() const;
  uint64_t bytes_to_run_beside(const DeviceMemory& old, size_t device, size_t old_device) const;
  Task<> restore_regions();
  Task<bool> leave_lost_gpu();
  void hold(Reservation reservation);

  WorkerContext& context_;
  Program& program_;
  Launcher& launcher_;
  std::shared_ptr<Parked> resting_processes_;
  Condition allocated_;
  Job restoring_;
};

}  // namespace stoker
