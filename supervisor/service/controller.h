#pragma once

#include "base/error.h"
#include "supervisor/service/service.h"

namespace stoker {

// Keeps one worker as it is wanted. A command only changes what is wanted, and waits for the result; one loop takes the
// steps that decide() names. So a command goes on if its caller is cancelled. Stop it before destroying it.
class Controller {
 public:
  Controller(WorkerConfig config, Surroundings surroundings);

  const WorkerConfig& config() const { return service_.config; }
  WorkerState state() const { return shown_state(service_.state); }

  // These throw an Error that says why if they fail, or if a newer command has made them pointless.
  // The first two return once the worker serves.
  Task<> start();
  Task<> wake();
  // Returns once every process has been reaped and every region dropped.
  Task<> stop();
  Task<> scale(int replicas);
  // These two roll out a version, and return once the old one has ended. After an Error the old one serves as before.
  Task<> restart(std::string snapshot_id = {}, bool cold = false);
  // False if there was nothing to do.
  Task<bool> reload(WorkerConfig config, bool retry_if_failed);
  // The config in force, or that of the newest rollout.
  const WorkerConfig& wanted_config() const;
  Task<> park(Command::ParkCause cause = Command::ParkCause::kCommand);
  Task<> migrate(std::vector<std::string> devices, bool force);
  Task<Json> create_snapshot();

  // Runs `serve` with the current version's router once the gate lets it. Throws an HttpError if it does not.
  Task<Json> admit(Instant arrived, Demand& demand, std::function<Task<Json>(Router&)> serve);

 protected:
  // Brings the state up to date, and gives it.
  const ServiceState& observe();
  // Rolls out a version that runs there.
  Task<> start_anew_on(std::vector<std::string> devices);

  Service service_;

 private:
  struct Outcome {
    bool ended = false;
    std::optional<Error> error;
    std::string result;  // JSON
  };

  // commands.cpp
  void require_running() const;
  void supersede(const Command& older);
  std::shared_ptr<Outcome> submit(Command command);
  Task<Json> result_of(std::shared_ptr<Outcome> outcome);
  Task<> roll_out(Rollout rollout);
  void end_command(uint64_t id, std::optional<Error> error, std::string result = "null");
  void end_commands(const std::string& why);

  // controller.cpp
  Task<> run();
  void take(const Step& step);
  Task<> carry_out(Command command);
  void begin_clearing(Phase phase);

  std::map<uint64_t, std::shared_ptr<Outcome>> outcomes_;  // by the command's id
  uint64_t next_command_ = 1;
  Job command_;
  Job clearing_;
  Job loop_;
};

}  // namespace stoker
