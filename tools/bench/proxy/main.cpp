// What the proxy adds to a small request: the same server is asked directly and through it, in turns, by a client with
// a kept-alive connection. The server, the proxy and the client each have a thread.

#include <algorithm>
#include <cstdio>
#include <thread>

#include "supervisor/http/proxy.h"
#include "supervisor/http/server.h"

namespace stoker {
namespace {

constexpr size_t kRequests = 20'000;
constexpr size_t kBodyBytes = 256;

Task<> echo(Exchange& exchange) {
  const std::string body = co_await exchange.read_body();
  exchange.respond(200, "text/plain", body);
}

Task<> relay(Upstream& upstream, Exchange& exchange) {
  co_await exchange.peek_body();
  const Forwarding forwarding{.target = exchange.target()};
  const Forwarded forwarded = co_await upstream.forward(exchange, forwarding);
  if (forwarded.outcome != Forwarded::Outcome::kAnswered) fail("{}", forwarded.reason);
}

// An echo server, or a proxy to `upstream_port`, on a thread of its own.
class ServerThread {
 public:
  explicit ServerThread(std::optional<uint16_t> upstream_port = {})
      : port_(local_address(sockets_.front().get()).port), thread_([this, upstream_port] { serve(upstream_port); }) {}
  ~ServerThread() { stop_.second.reset(); }

  uint16_t port() const { return port_; }

 private:
  void serve(std::optional<uint16_t> upstream_port) {
    EventLoop loop;
    std::optional<Upstream> upstream(upstream_port);
    const HttpServer server(std::move(sockets_), {}, [&upstream](Exchange& exchange) {
      return upstream ? relay(*upstream, exchange) : echo(exchange);
    });
    loop.run(readable(stop_.first.get()));
  }

  std::vector<UniqueFd> sockets_ = listen_on({"127.0.0.1", 0});
  uint16_t port_;
  FdPair stop_ = make_pipe();
  std::jthread thread_;
};

Task<Duration> time_request(Stream& server) {
  const std::string sent(kBodyBytes, 'x');
  const Instant start = Clock::now();
  server.queue(formatted("POST /echo HTTP/1.1\r\nHost: bench\r\nContent-Length: {}\r\n\r\n{}", sent.size(), sent));
  server.flush();
  MessageReader response(server, MessageReader::Kind::kResponse, kMaxResponseHeaderBytes);
  co_await response.read_head(kNever);
  std::string received;
  while (!response.done()) co_await response.read_body(received, kNever);
  if (received != sent) fail("the echo is wrong: {}", received);
  co_return Clock::now() - start;
}

// Prints a row, and gives the median in milliseconds.
double report(const char* name, std::vector<Duration> times) {
  std::ranges::sort(times);
  const double median_ms = to_ms(times[times.size() / 2]);
  std::printf("%-8s median %.3f ms, 99th percentile %.3f ms\n", name, median_ms, to_ms(times[times.size() * 99 / 100]));
  return median_ms;
}

void compare() {
  const ServerThread server;
  const ServerThread proxy(server.port());
  EventLoop loop;
  Stream to_server(loop.run(connect_to_port(server.port(), kNever)));
  Stream to_proxy(loop.run(connect_to_port(proxy.port(), kNever)));
  std::vector<Duration> direct(kRequests);
  std::vector<Duration> proxied(kRequests);
  for (size_t i = 0; i < kRequests; ++i) {
    direct[i] = loop.run(time_request(to_server));
    proxied[i] = loop.run(time_request(to_proxy));
  }
  const double direct_ms = report("direct", direct);
  std::printf("added    median %.3f ms\n", report("proxied", proxied) - direct_ms);
}

}  // namespace
}  // namespace stoker

int main() { stoker::compare(); }
