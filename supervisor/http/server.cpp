#include "supervisor/http/server.h"

#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/finally.h"
#include "base/log.h"

namespace stoker {
namespace {

// A flood of connections must not keep the loop from the streams that it already has.
constexpr int kAcceptsPerTurn = 16;
// Connections over the limit, which get a health check's answer or a refusal.
constexpr size_t kMostSurplus = 256;
// Descriptors that clients never get, so that recoveries, logs and commands have them: a quarter, up to this many.
constexpr size_t kMostReserved = 4096;

// Closes the connection that has gone longest without a request, if it has had none since `time`.
bool close_one_unused(std::unordered_set<Connection*>& connections, Instant time) {
  const auto oldest = std::ranges::min_element(connections, {}, &Connection::unused_since);
  if (oldest == connections.end() || (*oldest)->unused_since > time) return false;
  (*oldest)->stream.abort();
  connections.erase(oldest);
  return true;
}

// A listener stays readable while accept() lacks these, so waiting on it would spin.
bool lacks_resources(int code) { return code == EMFILE || code == ENFILE || code == ENOBUFS || code == ENOMEM; }

}  // namespace

HttpServer::HttpServer(std::vector<UniqueFd> sockets, const Limits& limits, Handler handler)
    : service_{limits, std::move(handler)},
      port_(local_address(sockets.at(0).get()).port),
      loopback_only_(std::ranges::all_of(sockets, is_loopback, &UniqueFd::get)),
      listeners_(std::move(sockets)) {
  set_limits(limits);
  for (const UniqueFd& socket : listeners_) {
    set_nonblocking(socket.get());
    accepting_.emplace_back(accept_from(socket.get()));
  }
}

void HttpServer::set_limits(const Limits& limits) {
  service_.limits = limits;
  service_.bodies.set_total(limits.max_buffered_bytes);
  rlimit descriptors{};
  ::getrlimit(RLIMIT_NOFILE, &descriptors);
  const size_t total = descriptors.rlim_cur;
  most_surplus_ = std::min(total / 16, kMostSurplus);
  // Each client may need a connection to a program as well.
  const size_t room = (total - std::min(total / 4, kMostReserved) - most_surplus_) / 2;
  most_clients_ = std::min<size_t>(limits.max_connections, room);
  if (std::cmp_less(room, limits.max_connections)) {
    log_warning(
        "only {} connections fit the limit of {} descriptors; raise `ulimit -n` or lower limits.max_connections", room,
        total);
  }
}

void HttpServer::stop_listening() {
  accepting_.clear();
  listeners_.clear();
}

Task<bool> HttpServer::drain(Instant deadline) {
  co_await sleep_for({});  // for connections that were accepted in this turn
  service_.closing = true;
  notify_clients();
  const auto all_left = [this] { return clients_.empty(); };
  co_return co_await client_left_.until(all_left, deadline);
}

void HttpServer::notify_clients() {
  for (Connection* client : clients_) client->stream.changed().notify_all();
  for (Connection* client : surplus_) client->stream.changed().notify_all();
}

void HttpServer::pause() {
  service_.paused = true;
  notify_clients();
}

void HttpServer::unpause() {
  service_.paused = false;
  notify_clients();
}

size_t HttpServer::unsaveable() const {
  return serving_.size() - surplus_.size() - std::ranges::count_if(clients_, &Connection::saveable);
}

std::vector<HttpServer::Saved> HttpServer::save() const {
  std::vector<Saved> saved;
  for (const Connection* client : clients_) {
    if (client->phase == Connection::Phase::kClosing) continue;
    const bool stood_in = client->exchange != nullptr && !client->exchange->replayable();
    saved.push_back({client->stream.fd(), client->unread(), std::string(client->stream.unsent()),
                     stood_in ? client->exchange : nullptr});
  }
  return saved;
}

void HttpServer::resume(UniqueFd socket, std::string unread, std::string unsent, Handler handler) {
  serving_.spawn(serve(std::move(socket), std::move(unread), std::move(unsent), std::move(handler)));
}

Task<> HttpServer::accept_from(int listener) {
  Instant quiet_until;
  while (true) {
    co_await readable(listener);
    int failure = 0;
    for (int i = 0; i < kAcceptsPerTurn && failure == 0; ++i) {
      UniqueFd socket(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      failure = socket ? 0 : errno;
      if (socket) serving_.spawn(serve(std::move(socket)));
    }
    if (!lacks_resources(failure)) continue;
    if (Clock::now() >= quiet_until) {
      log_warning("cannot accept more connections: {}; raise `ulimit -n` or lower limits.max_connections",
                  errno_text(failure));
      quiet_until = after(std::chrono::minutes(1));
    }
    co_await sleep_for(std::chrono::milliseconds(50));
  }
}

// At the limit a newcomer takes the place of a connection that is not in use, so idle clients keep nobody out.
void HttpServer::admit(Connection& connection) {
  connection.surplus = service_.closing || (clients_.size() >= most_clients_ && !connection.next_handler &&
                                            !close_one_unused(clients_, Clock::now() - kShortestDisuse));
  if (connection.surplus && surplus_.size() >= most_surplus_) close_one_unused(surplus_, kNever);
  (connection.surplus ? surplus_ : clients_).insert(&connection);
}

Task<> HttpServer::serve(UniqueFd socket, std::string unread, std::string unsent, Handler handler) {
  Connection connection{.stream = Stream(std::move(socket), service_.limits.write_timeout),
                        .next_handler = std::move(handler)};
  Stream& client = connection.stream;
  admit(connection);
  const Finally forget([&] {
    clients_.erase(&connection);
    surplus_.erase(&connection);
    client_left_.notify_all();
  });
  client.unread(std::exchange(unread, {}));
  client.queue(std::exchange(unsent, {}));
  client.flush();
  client.receive();
  co_await serve_connection(connection, service_);
}

}  // namespace stoker
