#pragma once

#include <cstdint>
#include <functional>
#include <unordered_set>
#include <vector>

#include "base/fd.h"
#include "config/config.h"
#include "supervisor/async/job.h"
#include "supervisor/async/wait.h"
#include "supervisor/http/connection.h"
#include "supervisor/http/exchange.h"
#include "supervisor/http/socket.h"

namespace stoker {

// An HTTP/1.1 server on the event loop. Destroying it closes every connection and cancels every handler.
class HttpServer {
 public:
  // Called when a request's head has arrived. Its task is destroyed as soon as the client hangs up. If it throws
  // before it has begun a response, the client gets the HttpError's status, 400 for other bad input, or else 500.
  using Handler = std::function<Task<>(Exchange&)>;

  // The sockets are listening: from listen_on(), or inherited.
  HttpServer(std::vector<UniqueFd> sockets, const Limits& limits, Handler handler);
  HttpServer(HttpServer&&) = delete;

  uint16_t port() const { return port_; }
  bool loopback_only() const { return loopback_only_; }
  size_t connection_count() const { return clients_.size(); }

  void set_limits(const Limits& limits) { service_.limits = limits; }

  // Closes the listening sockets and idle connections, and waits for the requests in progress. False if some were
  // left at the deadline.
  Task<bool> drain(Instant deadline);

  // The rest is for passing the server to the program that this process will exec.

  // What a connection is in the middle of.
  struct Saved {
    int fd = -1;
    std::string unread;  // it begins with a stand-in for the head of the request in progress
    std::string unsent;
    const Exchange* exchange = nullptr;
  };

  // Until unpause(), it begins only the requests whose text starts with `urgent`.
  void pause(std::string urgent);
  void unpause();
  // Requests in progress that have no Exchange::save_handler, and connections that have only just come.
  size_t unsaveable() const;
  std::vector<Saved> save() const;
  const std::vector<UniqueFd>& listeners() const { return listeners_; }
  // Goes on with a saved connection. `handler`, if any, finishes its request.
  void resume(UniqueFd socket, std::string unread, std::string unsent, Handler handler);

 private:
  Task<> accept_from(int listener);
  Task<> serve(UniqueFd socket, std::string unread = {}, std::string unsent = {}, Handler handler = {});
  void notify_clients();

  ServerContext service_;
  uint16_t port_;
  bool loopback_only_;
  std::unordered_set<Connection*> clients_;  // each belongs to a job in `serving_`
  Condition client_left_;
  JobSet serving_;
  std::vector<UniqueFd> listeners_;
  std::vector<Job> accepting_;
};

}  // namespace stoker
