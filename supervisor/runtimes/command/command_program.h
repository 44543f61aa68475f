#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "supervisor/instance/program.h"
#include "supervisor/runtimes/command/ranks.h"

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
  void save(SnapshotInfo& info) const override;
  void adopt(const SnapshotInfo& info) override;
  Footprint footprint(const Place& place, size_t device) const override;
  std::string why_no_move(const Devices& targets) const override;
  bool must_start_anew_on(const Devices& targets) const override;
  void describe(Json& status) const override;
  Json serialize() const override;
  void inherit(const Json& saved) override;

 private:
  friend class CommandInstance;

  const CommandConfig& command() const { return context_.config.command.value(); }
  Task<> require_room(DeviceBytes wanted);
  std::vector<std::string> gpus_to_show() const;
  std::vector<RankSetting> rank_settings() const;
  void note_cold_start();
  void recall_fitness_for_slabs();
  void give_up_slabs(std::string_view call);

  std::vector<fs::path> files_;
  DeviceBytes gpu_bytes_;     // that a warm instance holds beyond the regions, once measured
  int fruitless_starts_ = 0;  // of ranks with slabs, before any has got warm; -1 afterwards
};

}  // namespace stoker
