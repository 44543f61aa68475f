#pragma once

#include <optional>
#include <string>

#include "supervisor/runtimes/builtin/engine_program.h"

namespace stoker {

// One stoker-worker process.
class EngineInstance : public ProcessInstance {
 public:
  EngineInstance(Role role, EngineProgram& program, std::shared_ptr<EngineMemory> memory);

  void enlist() override;
  Task<> withdraw(Instant deadline) override;

  bool can_be_serialized() const override { return ProcessInstance::can_be_serialized() && link_->between_frames(); }
  Json serialize(const KeepFd& keep) const override;
  void inherit(const Json& saved, const TakeFd& take) override;

 private:
  Launch prepare_launch() override;
  void on_spawned(Sandbox& sandbox, bool restored) override;
  Task<> until_warm() override;
  Task<> before_resume() override;
  Task<std::vector<pid_t>> find_gpu_processes() override;
  Task<std::string> canary() override;
  void drain_messages() override { link_->drain(); }
  void on_noticed(Death& death) override;
  void on_exited(Death& death) override;
  void on_gone() override;

  void connect(UniqueFd channel);
  void send(const ToEngine& message);
  void receive(FromEngine message);
  void hand_over(Death& death, bool regions_suspect);
  Task<> watch_progress();

  EngineProgram& program_;
  std::shared_ptr<EngineMemory> memory_;
  EngineId id_;
  std::optional<Link> link_;
  std::optional<std::string> canary_answer_;
  std::optional<Dispatcher::Loss> loss_;  // once its requests have been handed over
  bool tuned_ = false;

  // Signs of life, counted for the watchdog. Parsing has a thread of its own, which can hang alone.
  uint64_t steps_heard_ = 0;
  uint64_t parses_sent_ = 0;
  uint64_t parses_answered_ = 0;
  Job watchdog_;
};

}  // namespace stoker
