#include "supervisor/http/connection.h"

#include "base/log.h"

namespace stoker {
namespace {

// Closing a socket that has input unread resets it, and a client that is still sending would never see the response.
Task<> linger_on(Stream& client) {
  constexpr auto kLongest = std::chrono::seconds(5);
  client.end_output();
  const Instant deadline = after(kLongest);
  while (!client.input_ended() && Clock::now() < deadline) {
    client.consume(client.input().size());
    co_await client.wait_for_input(deadline);
  }
}

void answer_with_error(Exchange& exchange, const std::exception& thrown) {
  const auto* error = dynamic_cast<const Error*>(&thrown);
  const auto* http_error = dynamic_cast<const HttpError*>(&thrown);
  const bool bad_input = error != nullptr && error->kind() == Error::Kind::kBadInput;
  if (!bad_input) log_error("cannot answer {} {}: {}", exchange.method(), exchange.path(), thrown.what());
  if (exchange.begun()) return;
  if (http_error != nullptr) {
    exchange.refuse(http_error->status(), thrown.what(), http_error->code());
  } else {
    exchange.refuse(bad_input ? 400 : 500, thrown.what());
  }
}

Task<> run_handler(std::function<Task<>(Exchange&)> handler, Exchange& exchange, Condition& finished) {
  try {
    Task<> handling = handler(exchange);
    co_await handling;
    if (!exchange.begun()) fail("the request was left without a response");
  } catch (const std::exception& error) {
    answer_with_error(exchange, error);
  }
  finished.notify_all();
}

// False if none has begun to arrive within `patience`, or before the server began to close.
Task<bool> next_request_begins(Stream& client, const ServerContext& service, Duration patience) {
  const auto stirred = [&] { return !client.input().empty() || client.input_ended() || service.closing; };
  co_await client.changed().until(stirred, after(patience));
  while (service.paused && !client.input().starts_with(service.urgent)) co_await client.changed().wait();
  if (client.input().empty()) client.receive();
  co_return !client.input().empty() && !client.broken();
}

// True if the connection can carry another.
Task<bool> serve_request(Connection& connection, const ServerContext& service) {
  Stream& client = connection.stream;
  MessageReader reader(client, MessageReader::Kind::kRequest, service.limits.max_header_bytes);
  std::optional<HttpError> malformed;
  try {
    co_await reader.read_head(after(service.limits.read_timeout));
  } catch (const HttpError& error) {
    malformed = error;
  }
  if (malformed) {
    co_await turn_away(client, *malformed);
    co_return false;
  }

  Exchange exchange(client, reader, service.limits, service.closing);
  connection.exchange = &exchange;
  Task<> handling = run_handler(connection.next_handler ? std::exchange(connection.next_handler, {}) : service.handler,
                                exchange, client.changed());
  handling.start();
  while (!handling.done() && !exchange.abandoned()) co_await client.changed().wait();
  handling = {};
  connection.exchange = nullptr;

  co_await client.drained(0);
  if (exchange.reusable()) co_return true;
  if (!reader.arrived() || !client.input().empty()) co_await linger_on(client);
  co_return false;
}

}  // namespace

Task<> serve_connection(Connection& connection, const ServerContext& service) {
  Stream& client = connection.stream;
  for (Duration patience = service.limits.read_timeout;; patience = service.limits.idle_timeout) {
    const bool begun = co_await next_request_begins(client, service, patience);
    if (!begun) co_return;
    connection.between_requests = false;
    const bool reusable = co_await serve_request(connection, service);
    if (!reusable) co_return;
    connection.between_requests = true;
    client.shrink();
  }
}

Task<> turn_away(Stream& client, HttpError error) {
  const std::string body = error_body(error.status(), error.what(), error.code());
  client.queue(formatted("{}Content-Type: application/json\r\nContent-Length: {}\r\n{}Connection: close\r\n\r\n{}",
                         status_line(error.status()), body.size(), error.status() == 503 ? "Retry-After: 1\r\n" : "",
                         body));
  client.flush();
  co_await client.drained(0);
  co_await linger_on(client);
}

}  // namespace stoker
