#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "supervisor/gateway/incidents.h"
#include "supervisor/gateway/polls.h"
#include "supervisor/gateway/store_size.h"
#include "supervisor/gateway/traffic.h"
#include "supervisor/gateway/worker_finder.h"
#include "supervisor/http/server.h"

namespace stoker {

// The supervisor's HTTP server. It answers each request itself, or through the worker that the request is for.
class FrontDoor {
 public:
  // What it needs of the supervisor. All of it must outlive the front door.
  struct Supervised {
    Host& host;
    const Workers& workers;
    WallClock::time_point started;
    std::function<Json()> status;
    std::function<bool()> shutting_down;
  };

  // The sockets are listening.
  FrontDoor(Supervised supervised, std::vector<UniqueFd> sockets);
  FrontDoor(FrontDoor&&) = delete;

  HttpServer& server() { return server_; }

  // Finishes a request that the supervisor before an exec had begun. `saved` is from Exchange::save_handler.
  Task<> resume(std::shared_ptr<Worker> worker, Json saved, Exchange& exchange);

 private:
  using Visit = Traffic::Visit;

  const Config& config() const { return supervised_.host.config; }

  Task<> answer(Exchange& exchange);
  Task<> attend(Exchange& exchange, Visit& visit, Task<> answering);
  Task<> dispatch(Exchange& exchange, Visit& visit);
  Task<> answer_preflight(Exchange& exchange, Visit& visit);
  Task<> answer_metrics(Exchange& exchange);
  Task<> answer_for_parked(std::shared_ptr<Worker> worker, Poll poll, Exchange& exchange);
  Task<> hand_over(std::shared_ptr<Worker> worker, Exchange& exchange);
  Task<> finish(std::shared_ptr<Worker> worker, Json saved, Exchange& exchange);
  Task<bool> supervise(std::shared_ptr<Worker> worker, Exchange& exchange, Task<> serving);

  Supervised supervised_;
  WorkerFinder finder_;
  Incidents incidents_;
  Traffic traffic_;
  ModelLists model_lists_;
  StoreSize store_size_;
  HttpServer server_;  // last, since its handlers use the rest
};

}  // namespace stoker
