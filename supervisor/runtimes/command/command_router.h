#pragma once

#include "supervisor/instance/router.h"
#include "supervisor/runtimes/command/command_instance.h"

namespace stoker {

// Relays each request to the replica of a command that has the fewest.
class CommandRouter : public Router {
 public:
  explicit CommandRouter(WorkerContext& context) : context_(context) {}

  Task<Json> serve(Exchange& exchange, Instant arrived, Json journal) override;
  void release_requests() override { ++releases_; }
  uint64_t progress() const override { return answered_; }
  void describe(Json& status) const override;

 private:
  std::shared_ptr<CommandInstance> idlest_replica() const;

  WorkerContext& context_;
  uint64_t answered_ = 0;
  uint64_t releases_ = 0;
};

}  // namespace stoker
