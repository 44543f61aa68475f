#pragma once

#include <optional>
#include <string>

#include "supervisor/http/client.h"
#include "supervisor/http/proxy.h"
#include "supervisor/runtimes/command/command_program.h"
#include "supervisor/runtimes/command/port.h"

namespace stoker {

// One copy of a program, with all its processes, on a port of its own.
class CommandInstance : public ProcessInstance {
 public:
  CommandInstance(WorkerContext& context, Role role, CommandProgram& program);

  void enlist() override;
  Task<> withdraw(Instant deadline) override;
  Task<> rest() override;
  Task<> end_gracefully() override;
  Task<std::string> why_no_checkpoint() override;
  Task<std::string> why_no_copy() override;
  Task<bool> is_exclusive() override;

  Json serialize(const KeepFd& keep) const override;
  void inherit(const Json& saved, const TakeFd& take) override;

  Task<Forwarded> forward(Exchange& exchange, Forwarding forwarding);
  size_t requests() const { return requests_; }  // idle WebSockets do not count
  uint64_t deliveries() const { return deliveries_; }

 private:
  Task<> before_start() override;
  Launch prepare_launch() override;
  std::vector<std::string> visible_gpus() const override;
  uint16_t port() override { return port_.number(); }
  void on_spawned(Sandbox& sandbox, bool restored) override;
  Task<> until_warm() override;
  Task<> before_suspend() override;
  Task<> before_checkpoint() override;
  Task<> before_resume() override;
  Task<> after_resume() override;
  Task<std::vector<pid_t>> find_gpu_processes() override;
  Task<std::string> canary() override;
  void on_line(const std::string& line) override;
  void on_noticed(Death& death) override { death.requests = requests_; }

  const CommandConfig& command() const { return program_.command(); }
  std::map<std::string, std::string> environment() const;
  // By what was measured when the first instance was warm.
  uint64_t usual_checkpoint_bytes(size_t device) const;
  Task<uint64_t> estimate_checkpoint_bytes(size_t device);
  Task<> until_notified();
  Task<> until_answering();
  Task<HttpResponse> call(HttpRequest request, std::string purpose);
  Task<> run_hooks(const std::vector<Hook>& hooks, std::string key);
  void begin_probing();
  Task<> probe_liveness();
  Task<> watch_for_hang();
  uint64_t region_bytes() const;
  Task<DeviceBytes> unclaimed_gpu_bytes();
  std::optional<uint64_t> bytes_of_others() const;
  Task<DeviceBytes> measure_gpu_bytes();

  CommandProgram& program_;
  Port port_;
  std::optional<Upstream> upstream_;
  std::string notify_name_;
  UniqueFd notify_socket_;
  bool logged_ready_ = false;
  bool is_copy_ = false;  // of a snapshot, and yet to be reseeded
  DeviceBytes unclaimed_at_start_;
  std::optional<uint64_t> others_at_start_;
  bool restored_ = false;
  bool was_given_state_ = false;
  size_t requests_ = 0;
  uint64_t deliveries_ = 0;
  Job liveness_;
  Job watchdog_;
};

}  // namespace stoker
