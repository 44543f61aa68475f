#pragma once

#include <map>
#include <string>

#include "config/config.h"
#include "supervisor/http/exchange.h"

// Requests that only ask after a program: for its health, its metrics or its models.

namespace stoker {

enum class Poll : uint8_t { kNone, kHealth, kMetrics, kModels };

Poll kind_of_poll(const WorkerConfig& worker, const Exchange& exchange);

// What each program last answered to GET /v1/models, to be repeated while it is parked.
class ModelLists {
 public:
  // Keeps the response that the exchange is about to get, if that is a plain 200 of at most 1 MiB.
  void listen(const WorkerConfig& worker, Exchange& exchange);

  // Responds with it, if it was given under the same config to a request with the same credentials.
  bool repeat(const WorkerConfig& worker, Exchange& exchange) const;

 private:
  struct Kept {
    std::optional<CommandConfig> command;
    std::string credentials;
    std::string body;
  };

  std::map<std::string, Kept> by_worker_;
};

}  // namespace stoker
