#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "supervisor/async/task.h"
#include "supervisor/http/exchange.h"

namespace stoker {

struct Forwarded {
  enum class Outcome : uint8_t {
    kAnswered,     // the client has the program's whole response, or their WebSocket has closed
    kUndelivered,  // the program saw none of the request: it can be forwarded again
    kUnanswered,   // the program may have acted on it; if that is safe, it can be forwarded again
    kSpent,        // likewise unanswered, but the body was not kept: respond with an error
    kInterrupted,  // a stream had begun, and its journal lets it be forwarded again
    kCutShort,     // the response had begun: throw an HttpError, which ends an event stream and breaks any other
  };

  Outcome outcome = Outcome::kAnswered;
  std::string reason;  // unless answered
};

// How a request is to reach a program.
struct Forwarding {
  std::string target;      // in place of the request's own
  std::string prefix;      // what was taken off its path
  bool keep_body = false;  // until the response begins, so that the request can be sent again
  // Asked when a response that has no length ends, as that looks the same whether the program finished or died.
  std::function<bool()> program_died;
};

// The reverse proxy to one instance of a program on 127.0.0.1, with its kept-alive connections. Destroying it is like
// close_connections(): a forward() in progress may outlive it.
class Upstream {
 public:
  explicit Upstream(uint16_t port);
  Upstream(Upstream&&) = delete;
  ~Upstream();

  // Relays the request and the response. Bodies of any size are streamed in
  // bounded memory, so Limits::max_body_bytes does not apply. Throws an HttpError if the client's side is at fault.
  // The exchange's body may have been peeked at, but not read.
  Task<Forwarded> forward(Exchange& exchange, Forwarding forwarding);

  // Closes the idle connections now, as a snapshot needs, and breaks those in use; a WebSocket gets close
  // frames. Later requests open new ones.
  void close_connections();

 private:
  std::shared_ptr<class ConnectionPool> pool_;
};

}  // namespace stoker
