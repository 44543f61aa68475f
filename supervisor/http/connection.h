#pragma once

#include <functional>

#include "config/config.h"
#include "supervisor/async/task.h"
#include "supervisor/http/exchange.h"

namespace stoker {

// What a server's connections share. It outlives them.
struct ServerContext {
  Limits limits;
  std::function<Task<>(Exchange&)> handler;
  // After changing one of these, notify each stream.
  bool closing = false;
  bool paused = false;  // no request is begun, unless it starts with `urgent`
  std::string urgent;
};

struct Connection {
  Stream stream;
  bool between_requests = true;
  Exchange* exchange = nullptr;                   // while its handler runs
  std::function<Task<>(Exchange&)> next_handler;  // if set, it takes the next request in place of the service's
};

// Serves requests one after another until the connection should be closed.
Task<> serve_connection(Connection& connection, const ServerContext& service);

// Answers with `error` where there is no request to answer, and ends when the connection can be closed.
Task<> turn_away(Stream& client, HttpError error);

}  // namespace stoker
