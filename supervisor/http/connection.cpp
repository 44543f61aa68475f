#include "supervisor/http/connection.h"

#include <algorithm>

#include "base/finally.h"

namespace stoker {
namespace {

using Phase = Connection::Phase;

// Closing a socket that has input unread resets it, and a client that is still sending would never see the response.
Task<> linger_on(Connection& connection, ServerContext& service) {
  constexpr auto kLongestPause = std::chrono::seconds(5);
  Stream& client = connection.stream;
  connection.phase = Phase::kClosing;
  connection.unused_since = Clock::now();
  client.end_output();
  const Instant deadline = after(std::max<Duration>(service.limits.read_timeout, kLongestPause));
  for (bool sending = true; sending && !client.input_ended() && Clock::now() < deadline;) {
    co_await service.bulk_turns.wait();
    client.consume(client.input().size());
    sending = co_await client.wait_for_input(after(kLongestPause));
  }
}

Task<> run_handler(std::function<Task<>(Exchange&)> handler, Exchange& exchange, Condition& finished) {
  const Finally announce([&finished] { finished.notify_all(); });
  try {
    Task<> handling = handler(exchange);
    co_await handling;
    if (!exchange.begun()) fail("the request was left without a response");
  } catch (const std::exception& error) {
    exchange.fail_with(exchange.error_for(error));
  }
}

// Runs the handler until it has ended or the client has hung up.
Task<> handle_request(std::function<Task<>(Exchange&)> handler, Exchange& exchange, Stream& client) {
  Task<> handling = run_handler(std::move(handler), exchange, client.changed());
  handling.start();
  for (Duration pause = std::chrono::milliseconds(1); !handling.done();) {
    // A tunnel may still have bytes to pass on, and ends by itself.
    const bool in_doubt = client.input_ended() && exchange.status() != kSwitchingProtocols;
    if (in_doubt) exchange.probe_client();
    if (client.broken()) break;
    co_await client.changed().wait(in_doubt ? after(pause) : kNever);
    if (in_doubt) pause = std::min<Duration>(2 * pause, std::chrono::seconds(1));
  }
}

bool begins_with_health_check(std::string_view input) {
  const size_t space = input.find(' ');
  const size_t end = input.find_first_of(" ?", space + 1);
  return end != std::string_view::npos &&
         is_health_check(input.substr(0, space), input.substr(space + 1, end - space - 1));
}

// False if none has begun to arrive within `patience`. A server that is closing waits only for a client that is
// probably about to send, whose request would otherwise cross the close and be lost.
Task<bool> next_request_begins(Stream& client, const ServerContext& service, Duration patience) {
  const Instant idle_from = after(kShortestDisuse);
  const auto stirred = [&] { return !client.input().empty() || client.input_ended(); };
  const auto stirred_or_closing = [&] { return stirred() || service.closing; };
  co_await client.changed().until(stirred_or_closing, after(patience));
  if (service.closing) co_await client.changed().until(stirred, idle_from);
  while (service.paused && !begins_with_health_check(client.input()) && !client.broken()) {
    co_await client.changed().wait();
  }
  if (client.input().empty()) client.receive();
  co_return !client.input().empty() && !client.broken();
}

// Gives the reason if the request cannot be handled.
Task<std::optional<HttpError>> read_request_head(Connection& connection, MessageReader& reader,
                                                 const ServerContext& service) {
  connection.reader = &reader;
  const Finally done([&connection] { connection.reader = nullptr; });
  try {
    co_await reader.read_head(after(service.limits.read_timeout));
  } catch (const HttpError& error) {
    co_return error;
  }
  const MessageHead& head = reader.head();
  const bool is_stand_in = connection.next_handler != nullptr;
  if (!head.http_1_0 && !is_stand_in && count_headers(head.headers, "Host") != 1) {
    co_return HttpError(400, "an HTTP/1.1 request needs one Host header", "invalid_http");
  }
  if (connection.surplus && !is_health_check(head.method, head.target.substr(0, head.target.find('?')))) {
    if (service.closing) co_return HttpError(503, "the server is shutting down", "worker_unavailable");
    co_return HttpError(503, "the server has too many connections open (limits.max_connections)",
                        "too_many_connections");
  }
  co_return std::nullopt;
}

void send_refusal(Stream& client, const HttpError& error) {
  const std::string body = error_body(error.status(), error.what(), error.code());
  client.queue(formatted("{}Content-Type: application/json\r\nContent-Length: {}\r\n{}Connection: close\r\n\r\n{}",
                         status_line(error.status()), body.size(), error.status() == 503 ? "Retry-After: 1\r\n" : "",
                         body));
  client.flush();
}

enum class Afterwards : uint8_t { kNextRequest, kClose, kLinger };

// Ends when the response has been queued.
Task<Afterwards> serve_request(Connection& connection, ServerContext& service) {
  Stream& client = connection.stream;
  MessageReader reader(client, MessageReader::Kind::kRequest, service.limits.max_header_bytes);
  const std::optional<HttpError> refusal = co_await read_request_head(connection, reader, service);
  if (refusal) {
    send_refusal(client, *refusal);
    co_return Afterwards::kLinger;
  }

  Exchange exchange(client, reader, service, connection.next_handler != nullptr);
  if (connection.surplus) exchange.close_afterwards();
  connection.unused_since = kNever;
  connection.exchange = &exchange;
  const Finally done([&connection] { connection.exchange = nullptr; });
  Task<> handling = handle_request(
      connection.next_handler ? std::exchange(connection.next_handler, {}) : service.handler, exchange, client);
  co_await handling;
  if (exchange.reusable()) co_return Afterwards::kNextRequest;
  const bool may_send_more = !reader.arrived() || !client.input().empty() || exchange.status() == kSwitchingProtocols;
  co_return may_send_more ? Afterwards::kLinger : Afterwards::kClose;
}

}  // namespace

bool Connection::saveable() const {
  if (phase != Phase::kInRequest || reader != nullptr) return true;
  return exchange != nullptr && (exchange->replayable() || (exchange->save_handler && !exchange->ended()));
}

std::string Connection::unread() const {
  std::string taken;
  if (reader != nullptr) taken = reader->replay({});
  if (exchange != nullptr) taken = exchange->replayable() ? exchange->replay() : exchange->stand_in_head();
  return taken.append(stream.input());
}

Task<> serve_connection(Connection& connection, ServerContext& service) {
  Stream& client = connection.stream;
  for (Duration patience = service.limits.read_timeout;; patience = service.limits.idle_timeout) {
    const bool begun = co_await next_request_begins(client, service, patience);
    Afterwards afterwards = Afterwards::kClose;
    if (begun) {
      connection.phase = Phase::kInRequest;
      afterwards = co_await serve_request(connection, service);
    }
    if (afterwards == Afterwards::kNextRequest) connection.phase = Phase::kBetweenRequests;
    co_await client.drained(0);
    if (afterwards == Afterwards::kLinger) co_await linger_on(connection, service);
    if (afterwards != Afterwards::kNextRequest) co_return;
    connection.unused_since = Clock::now();
    client.shrink();
  }
}

}  // namespace stoker
