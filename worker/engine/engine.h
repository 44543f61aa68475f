#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "ipc/engine_protocol.h"
#include "worker/api/response.h"
#include "worker/api/served_model.h"
#include "worker/engine/scheduler.h"

namespace stoker {

// The open requests of one instance: joins the scheduler to their responses, as ipc/engine_protocol.h describes. It
// does no I/O. For one thread; the model and the back ends must outlive it.
class Engine {
 public:
  Engine(const ServedModel& model, Backend& backend, const BackendLimits& limits, int steps_in_flight,
         Backend* prefill_lane = nullptr);

  void handle(const Open& open);
  void handle(const Run& run);
  void handle(const Grant& grant) { scheduler_.grant(grant); }
  void handle(const Pause& pause) { scheduler_.pause(pause.sequence); }
  void handle(const Close& close);

  // Works until there is something to report, which takes at most one step. Nothing means that only a message can
  // change that.
  std::optional<Progress> advance();

 private:
  struct OpenRequest {
    OpenRequest(const ServedModel& model, const Open& open);

    ResponseWriter response;
    Grammar grammar;
  };

  void report(const StepResult& result, Progress& progress);

  const ServedModel& model_;
  Scheduler scheduler_;
  std::map<uint64_t, OpenRequest> requests_;
  std::vector<SequenceId> never_run_;  // Runs that crossed the end of their sequence
};

}  // namespace stoker
