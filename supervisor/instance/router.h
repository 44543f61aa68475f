#pragma once

#include "base/json_fwd.h"
#include "supervisor/async/wait.h"

namespace stoker {

class Exchange;

// How requests reach the instances of one version of a worker.
class Router {
 public:
  virtual ~Router() = default;

  // Answers a request that has passed the gate, and gives null. If the request is released first, this gives its
  // journal instead, from which any version's router may go on. A new request has a null `journal`.
  virtual Task<Json> serve(Exchange& exchange, Instant arrived, Json journal) = 0;
  // Lets go of every request that is not in the hands of a program.
  virtual void release_requests() = 0;
  // The instances to come will be made from other files, so they cannot continue an answer.
  virtual void files_changed() { release_requests(); }

  // Grows when useful work is done, which tells a crash from a crash loop.
  virtual uint64_t progress() const = 0;
  virtual void describe(Json& /*status*/) const {}

  // For an exec. While paused, requests that have an Exchange::save_handler stand still; at_rest() says when they do.
  virtual void set_paused(bool /*paused*/) {}
  virtual bool at_rest() const { return true; }
};

}  // namespace stoker
