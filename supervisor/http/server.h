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
  // Called when a request's head has arrived. Its task is destroyed as soon as the client hangs up. If it throws,
  // the client gets the HttpError, a 400 for other bad input, or else an id by which the log gives the cause.
  using Handler = std::function<Task<>(Exchange&)>;

  // The sockets are listening: from listen_on(), or inherited.
  HttpServer(std::vector<UniqueFd> sockets, const Limits& limits, Handler handler);
  HttpServer(HttpServer&&) = delete;

  uint16_t port() const { return port_; }
  bool loopback_only() const { return loopback_only_; }
  size_t connection_count() const { return clients_.size(); }

  const BodyBudget& bodies() const { return service_.bodies; }

  // It keeps fewer than `max_connections` if they would leave too few descriptors for the rest of the process.
  void set_limits(const Limits& limits);

  void stop_listening();
  // Ends each connection after its next response, or once it is idle, and waits for that. False if some were left at
  // the deadline. New connections get only health checks answered.
  Task<bool> drain(Instant deadline);

  // The rest is for passing the server to the program that this process will exec.

  // What a connection is in the middle of.
  struct Saved {
    int fd = -1;
    std::string unread;  // it begins with the request in progress, or with a stand-in for its head
    std::string unsent;
    const Exchange* exchange = nullptr;  // if the head is a stand-in
  };

  // Until unpause(), it begins only health checks, and it closes WebSockets as they fall idle.
  void pause();
  void unpause();
  // Requests in progress that cannot be saved, and connections that have only just come.
  size_t unsaveable() const;
  std::vector<Saved> save() const;
  const std::vector<UniqueFd>& listeners() const { return listeners_; }
  // Goes on with a saved connection. `handler`, if any, finishes its request.
  void resume(UniqueFd socket, std::string unread, std::string unsent, Handler handler);

 private:
  Task<> accept_from(int listener);
  Task<> serve(UniqueFd socket, std::string unread = {}, std::string unsent = {}, Handler handler = {});
  void admit(Connection& connection);
  void notify_clients();

  ServerContext service_;
  uint16_t port_;
  bool loopback_only_;
  size_t most_clients_ = 0;
  size_t most_surplus_ = 0;
  // Each connection belongs to a job in `serving_`.
  std::unordered_set<Connection*> clients_;
  std::unordered_set<Connection*> surplus_;
  Condition client_left_;
  JobSet serving_;
  std::vector<UniqueFd> listeners_;
  std::vector<Job> accepting_;
};

}  // namespace stoker
