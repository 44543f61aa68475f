#pragma once

#include "supervisor/async/mutex.h"
#include "supervisor/instance/router.h"
#include "supervisor/instance/suspects.h"
#include "supervisor/runtimes/command/command_instance.h"

namespace stoker {

// Relays each request to the replica of a command that has the fewest.
//
// A recognised engine's stream is journalled, and continued on another replica of the same version if it is cut.
//
// Requests that were unfinished at two deaths are put on trial one after another, each for twice as long as those
// deaths took to come. The others go on meanwhile, because a program's requests cannot be taken back.
class CommandRouter : public Router {
 public:
  explicit CommandRouter(WorkerContext& context) : context_(context) {}

  Task<Json> serve(Exchange& exchange, Instant arrived, Json journal) override;
  void release_requests() override { ++releases_; }
  void files_changed() override;
  uint64_t progress() const override { return progress_; }
  void describe(Json& status) const override;

 private:
  std::shared_ptr<CommandInstance> idlest_replica() const;
  Task<> begin_journal(Exchange& exchange);
  Task<Forwarded> forward(CommandInstance& instance, Exchange& exchange, Forwarding forwarding, Mutex::Lock& trial);
  Task<Forwarded> deliver(std::shared_ptr<CommandInstance> instance, Exchange& exchange, Forwarding forwarding,
                          Mutex::Lock trial);

  WorkerContext& context_;
  uint64_t answered_ = 0;
  uint64_t progress_ = 0;  // responses begun, continued, and requests convicted
  uint64_t releases_ = 0;
  uint64_t lineage_ = random_u64();  // shared by the instances that can continue each other's streams
  std::shared_ptr<class DrawSocket> draw_socket_;
  Suspects suspects_;
  Mutex trial_;
};

}  // namespace stoker
