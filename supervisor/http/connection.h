#pragma once

#include <functional>

#include "config/config.h"
#include "supervisor/async/task.h"
#include "supervisor/http/exchange.h"

namespace stoker {

// A client that has only just connected, or has just been answered, is probably about to send.
inline constexpr auto kShortestDisuse = std::chrono::seconds(1);

struct Connection {
  enum class Phase : uint8_t {
    kBetweenRequests,  // the last response may still be on its way out
    kInRequest,
    kClosing,  // all has been sent
  };

  // Whether another process could go on with it as it is now, given unread() as its input.
  bool saveable() const;
  std::string unread() const;

  Stream stream;
  bool surplus = false;  // over the limit or too late, it gets one answer: to a health check, or a refusal
  std::function<Task<>(Exchange&)> next_handler;  // if set, it takes the next request in place of the service's
  Phase phase = Phase::kBetweenRequests;
  Instant unused_since = Clock::now();    // kNever from a request's whole head to the end of its response
  const MessageReader* reader = nullptr;  // while a head is being read
  Exchange* exchange = nullptr;           // while its handler runs
};

// Serves requests one after another until the connection should be closed.
Task<> serve_connection(Connection& connection, ServerContext& service);

}  // namespace stoker
