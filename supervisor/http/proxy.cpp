#include "supervisor/http/proxy.h"

#include "base/text.h"
#include "supervisor/http/event_stream.h"
#include "supervisor/http/forwarding.h"
#include "supervisor/http/pool.h"
#include "supervisor/http/stream_journal.h"
#include "supervisor/http/tunnel.h"

namespace stoker {
namespace {

using Outcome = Forwarded::Outcome;

// A body that is streamed is kept up to this size, so that it can be sent again.
constexpr uint64_t kKeptBodyBytes = kMiB;
// A body that is in memory goes out in pieces, so that it is never there twice.
constexpr size_t kSentPieceBytes = 64 * kKiB;

bool asks_for_websocket(const MessageHead& request) {
  return request.upgrade && header_tokens(request.headers, "Upgrade").contains("websocket");
}

std::string upstream_head(const MessageHead& request, std::string_view target, const Headers& headers,
                          std::optional<uint64_t> body_bytes) {
  std::string head = request_line(request.method, target);
  for (const auto& [name, value] : headers) append_header(head, name, value);
  if (body_bytes) {
    append_header(head, "Content-Length", std::to_string(*body_bytes));
  } else if (request.chunked) {
    append_header(head, "Transfer-Encoding", "chunked");
  }
  if (asks_for_websocket(request)) head += "Connection: Upgrade\r\nUpgrade: websocket\r\n";
  return head + "\r\n";
}

}  // namespace

// One try at passing an exchange over one connection. The two bodies travel at the same time, because a program may
// answer before it has read the request, or as it reads.
class Relay {
 public:
  Relay(Exchange& exchange, Stream& program, uint16_t port, const Forwarding& forwarding)
      : exchange_(exchange),
        program_(program),
        port_(port),
        forwarding_(forwarding),
        response_(program, MessageReader::response_to(exchange.method()), kMaxResponseHeaderBytes) {}

  Task<Forwarded> run() {
    if (exchange_.body_taken_) fail("cannot forward {}: its body has been read", exchange_.path());
    Headers headers = headers_for_program(exchange_, forwarding_.prefix, port_);
    if (journal_) {
      sending_ = send_with_journal(std::move(headers), journal_->begin_delivery(*exchange_.body_));
    } else {
      program_.queue(upstream_head(request(), forwarding_.target, headers, request().content_length));
      sending_ = send_body();
    }
    sending_.start();
    std::string reason;
    try {
      co_await pass_response();
      co_return Forwarded{};
    } catch (const Error& error) {
      reason = error.what();
    }
    if (exchange_.sends_events_) exchange_.write(events_.separator());
    if (client_fault_) std::rethrow_exception(client_fault_);
    Outcome outcome = exchange_.body_taken_ ? Outcome::kSpent : Outcome::kUnanswered;
    if (exchange_.begun()) outcome = can_continue() ? Outcome::kInterrupted : Outcome::kCutShort;
    if (journal_ && journal_->complete()) {
      exchange_.end();
      outcome = Outcome::kAnswered;
    }
    co_return Forwarded{outcome, std::move(reason)};
  }

  // Whether the program's connection is between two requests.
  bool reusable() const {
    const MessageHead& head = response_.head();
    return sending_.done() && response_.done() && head.keep_alive && head.status != kSwitchingProtocols;
  }

 private:
  const MessageHead& request() const { return exchange_.reader_.head(); }

  bool can_continue() const { return journal_ && journal_->can_continue() && !exchange_.body_taken_; }

  // Whether the part of the body that is in memory may stay there. It takes a share of the budget if it needs one.
  bool keeps_body() {
    if (!forwarding_.keep_body || exchange_.body_taken_ || (exchange_.begun() && !can_continue())) return false;
    const uint64_t bytes = exchange_.body_->size();
    if (bytes > kSmallBodyBytes && !exchange_.service_.bodies.is_half_free()) return false;
    if (bytes <= std::max(kSmallBodyBytes, exchange_.share_.bytes())) return true;
    if (bytes > kKeptBodyBytes) return false;
    exchange_.share_ =
        exchange_.service_.bodies.try_take(std::min(exchange_.body_bytes().value_or(kKeptBodyBytes), kKeptBodyBytes));
    return bytes <= exchange_.share_.bytes();
  }

  Task<> send_body() {
    std::string& body = *exchange_.body_;
    try {
      exchange_.reader_.take_body(body);
      for (size_t sent_bytes = 0; !program_.broken();) {
        const std::string_view piece = std::string_view(body).substr(sent_bytes, kSentPieceBytes);
        sent_bytes += piece.size();
        send_piece(piece, sent_bytes == body.size() && exchange_.reader_.done());
        co_await program_.drained(0);
        const bool more = sent_bytes < body.size() || !exchange_.reader_.done();
        if (more) co_await exchange_.service_.bulk_turns.wait();
        if (sent_bytes < body.size()) continue;
        if (!keeps_body()) {
          exchange_.release_body();
          sent_bytes = 0;
        }
        if (exchange_.reader_.done() || program_.broken()) break;
        co_await exchange_.read_more(after(exchange_.service_.limits.read_timeout));
      }
    } catch (const std::exception&) {
      client_fault_ = std::current_exception();
      program_.abort();
    }
  }

  // The journal's members go before the brace that ends the body.
  Task<> send_with_journal(Headers headers, StreamJournal::Additions additions) {
    const std::string_view start = std::string_view(*exchange_.body_).substr(0, exchange_.body_->rfind('}'));
    additions.members += '}';
    std::ranges::move(additions.headers, std::back_inserter(headers));
    program_.queue(upstream_head(request(), forwarding_.target, headers, start.size() + additions.members.size()));
    size_t sent_bytes = 0;
    for (; start.size() - sent_bytes > kSentPieceBytes && !program_.broken(); sent_bytes += kSentPieceBytes) {
      program_.queue(start.substr(sent_bytes, kSentPieceBytes));
      program_.flush();
      co_await program_.drained(0);
      co_await exchange_.service_.bulk_turns.wait();
    }
    program_.queue(start.substr(sent_bytes, kSentPieceBytes));
    program_.queue(additions.members);
    program_.flush();
    co_await program_.drained(0);
    if (!keeps_body()) exchange_.release_body();
  }

  void send_piece(std::string_view bytes, bool last) {
    if (request().chunked) {
      if (!bytes.empty()) program_.queue_chunk(bytes);
      if (last) program_.queue_chunk({});
    } else {
      program_.queue(bytes);
    }
    program_.flush();
  }

  Headers headers_for_client() const {
    Headers headers = end_to_end(response_.head().headers);
    for (auto& [name, value] : headers) {
      if (to_lower(name) != "location") continue;
      value = location_for_client(value, forwarding_.prefix, exchange_.header("Host").value_or(""), port_);
    }
    return headers;
  }

  Task<> pass_websocket() {
    if (!asks_for_websocket(request()) || !sending_.done()) fail("the program changed protocols unasked");
    Headers headers = headers_for_client();
    headers.emplace_back("Upgrade", "websocket");
    exchange_.queue_head(kSwitchingProtocols, headers, std::nullopt);
    exchange_.end();
    const ServerContext& service = exchange_.service_;
    const TunnelIdleness idleness{.on_change = [this](bool idle) { exchange_.demand.set_idle(idle); },
                                  .must_close = [&service] { return service.paused || service.closing; }};
    co_await run_tunnel(exchange_.client_, program_, idleness);
  }

  void begin_response(const MessageHead& head) {
    if (!exchange_.begun()) {
      exchange_.queue_head(head.status, headers_for_client(), head.chunked ? std::nullopt : head.content_length);
    } else if (head.status != 200 || media_type(head.headers) != kEventStream) {
      journal_->give_up();
      fail("the successor answered {} to the stream's request", head.status);
    }
    if (!exchange_.sends_events_) journal_.reset();
    if (sending_.done() && !can_continue()) exchange_.release_body();
  }

  void apply_journal(std::string& piece) {
    if (!journal_) return;
    journal_->filter(piece);
    journal_->pay(exchange_.service_.bodies);
    if (sending_.done() && !journal_->can_continue()) exchange_.release_body();
  }

  Task<> pass_response() {
    co_await response_.read_head(kNever);
    const MessageHead& head = response_.head();
    if (head.status == kSwitchingProtocols) co_return co_await pass_websocket();

    begin_response(head);
    std::string piece;
    response_.take_body(piece);
    const bool ends_by_closing = !head.chunked && !head.content_length && !response_.arrived();
    while (!response_.done()) {
      apply_journal(piece);
      if (exchange_.sends_events_) events_.filter(piece);
      exchange_.write(piece);
      piece.clear();
      co_await exchange_.drained();
      co_await response_.read_body(piece, kNever);
    }
    if (ends_by_closing && forwarding_.program_died && forwarding_.program_died()) fail("the program ended");
    apply_journal(piece);
    if (journal_) piece += journal_->held();
    exchange_.queue_body(events_.held());
    exchange_.queue_body(piece);
    exchange_.end();
  }

  Exchange& exchange_;
  Stream& program_;
  uint16_t port_;
  const Forwarding& forwarding_;
  std::shared_ptr<StreamJournal> journal_ = exchange_.journal;
  MessageReader response_;
  EventStreamBuffer events_;
  std::exception_ptr client_fault_;
  Task<> sending_;
};

namespace {

Task<Forwarded> forward_through(std::shared_ptr<ConnectionPool> pool, Exchange& exchange, Forwarding forwarding) {
  std::shared_ptr<Stream> program;
  try {
    program = co_await pool->take();
  } catch (const Error& error) {
    co_return Forwarded{Outcome::kUndelivered, error.what()};
  }
  Relay relay(exchange, *program, pool->port(), forwarding);
  Forwarded forwarded = co_await relay.run();
  if (relay.reusable()) pool->give_back(program);
  co_return forwarded;
}

}  // namespace

Upstream::Upstream(uint16_t port) : pool_(std::make_shared<ConnectionPool>(port)) {}

Upstream::~Upstream() { close_connections(); }

Task<Forwarded> Upstream::forward(Exchange& exchange, Forwarding forwarding) {
  return forward_through(pool_, exchange, std::move(forwarding));
}

void Upstream::close_connections() { pool_->close_all(); }

}  // namespace stoker
