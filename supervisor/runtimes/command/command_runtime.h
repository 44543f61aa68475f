#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "supervisor/instance/runtime.h"

namespace stoker {

class CommandInstance;

inline constexpr const char* kVisibleDevices = "CUDA_VISIBLE_DEVICES";

// The variables that a program gets unless its `env` says otherwise.
std::map<std::string, std::string> default_environment(uint16_t port, bool checkpointed_on_gpu);

// A worker that runs any program, and relays HTTP to it.
class CommandRuntime : public Runtime {
 public:
  using Runtime::Runtime;

  Task<> prepare() override;
  Identity identity() const override;
  std::vector<fs::path> files() const override { return files_; }
  std::shared_ptr<Instance> make_instance(Instance::Role role) override;
  void save(SnapshotInfo& info) const override { info.gpu_bytes = gpu_bytes_; }
  void adopt(const SnapshotInfo& info) override { gpu_bytes_ = info.gpu_bytes; }
  std::string why_no_regions(const SnapshotInfo& info) const override;
  Task<bool> has_room() override;
  uint64_t replicas_bytes(const Place& /*place*/) const override { return gpu_bytes_ * context_.config.replicas; }
  std::string why_no_parking() const override;
  std::string why_no_move(const Place& target) const override;
  Task<> serve(Exchange& exchange, Instant arrived) override;
  uint64_t progress() const override { return answered_; }
  uint64_t instance_gpu_bytes() const override { return gpu_bytes_; }
  void describe(Json& status) const override;

  Json bequeath() const override;
  void inherit(const Json& saved) override;
  std::shared_ptr<Instance> inherit_instance(const Json& saved, const TakeFd& take) override;

 private:
  friend class CommandInstance;

  const CommandConfig& command() const { return context_.config.command.value(); }
  Task<uint64_t> free_gpu_bytes();
  Task<> require_room();
  std::vector<std::string> gpus_to_show() const;
  Task<std::shared_ptr<CommandInstance>> choose_instance(Instant arrived);

  std::vector<fs::path> files_;
  uint64_t gpu_bytes_ = 0;  // that a warm instance holds beyond the regions, once measured
  uint64_t answered_ = 0;
};

}  // namespace stoker
