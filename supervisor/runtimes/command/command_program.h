#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "supervisor/instance/program.h"

namespace stoker {

inline constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";

// The variables that a program gets unless its `env` says otherwise.
std::map<std::string, std::string> default_environment(uint16_t port, bool checkpointed_on_gpu);

// How a command is started: any program that serves HTTP on a port.
class CommandProgram : public Program {
 public:
  using Program::Program;

  Task<> prepare() override;
  std::vector<fs::path> files() const override { return files_; }
  std::shared_ptr<ProcessInstance> make_instance(Instance::Role role) override;
  Identity identity() const override;
  void save(SnapshotInfo& info) const override { info.gpu_bytes = gpu_bytes_; }
  void adopt(const SnapshotInfo& info) override { gpu_bytes_ = info.gpu_bytes; }
  Footprint footprint(const Place& place) const override;
  std::string why_no_move(const Place& target) const override;
  void describe(Json& status) const override;
  Json serialize() const override;
  void inherit(const Json& saved) override;

 private:
  friend class CommandInstance;

  const CommandConfig& command() const { return context_.config.command.value(); }
  Task<uint64_t> free_gpu_bytes();  // 0 if the driver cannot tell
  Task<> require_room(uint64_t bytes);
  // What the driver's checkpoint holds of an instance's GPU memory.
  uint64_t bytes_outside_slabs() const { return gpu_bytes_ - std::min(gpu_bytes_, context_.slab_bytes); }
  std::vector<std::string> gpus_to_show() const;
  void recall_fitness_for_slabs();
  void give_up_slabs(std::string_view call);

  std::vector<fs::path> files_;
  uint64_t gpu_bytes_ = 0;  // that a warm instance holds beyond the regions, once measured
};

}  // namespace stoker
