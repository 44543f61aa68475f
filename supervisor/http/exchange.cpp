#include "supervisor/http/exchange.h"

#include <array>
#include <ctime>

#include "base/finally.h"
#include "base/hash.h"
#include "base/log.h"
#include "supervisor/http/socket.h"
#include "supervisor/http/stream_journal.h"

namespace stoker {
namespace {

// Every response begins so, whatever its status.
constexpr std::string_view kStatusLineStart = "HTTP/1.1 ";
// In a stand-in head, it says that the client has been sent that much.
constexpr std::string_view kProbedHeader = "Stoker-Probed";
// A handler that cannot wait for its client, as the built-in engine's cannot, is this far ahead of it at most.
constexpr size_t kMostUnsentBytes = 16 * kMiB;
// How often the pace of an upload is looked at, while it holds a share that others want.
constexpr auto kPaceInterval = std::chrono::seconds(2);

[[noreturn]] void refuse_body(uint64_t max_bytes) {
  throw HttpError(413, formatted("the request's body is larger than {} (limits.max_body)", format_bytes(max_bytes)),
                  "body_too_large");
}

std::string http_date() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  ::gmtime_r(&now, &parts);
  std::array<char, 32> text{};
  return {text.data(), std::strftime(text.data(), text.size(), "%a, %d %b %Y %H:%M:%S GMT", &parts)};
}

Headers with_content_type(Headers headers, std::string_view content_type) {
  if (!content_type.empty()) headers.emplace(headers.begin(), "Content-Type", content_type);
  return headers;
}

}  // namespace

Exchange::Exchange(Stream& client, MessageReader& reader, ServerContext& service, bool is_stand_in)
    : client_(client),
      reader_(reader),
      service_(service),
      wants_continue_(!reader.head().http_1_0 && header_tokens(headers(), "Expect").contains("100-continue")),
      probed_(is_stand_in && header(kProbedHeader).has_value()) {}

std::string_view Exchange::path() const { return std::string_view(target()).substr(0, target().find('?')); }

std::string Exchange::peer() const { return peer_address(client_.fd()).host; }

std::optional<uint64_t> Exchange::body_bytes() const {
  if (reader_.head().chunked) return std::nullopt;
  return reader_.head().content_length.value_or(0);
}

Task<std::string_view> Exchange::peek_start() {
  if (body_taken_) fail("the body of {} {} has been read already", method(), path());
  collecting_ = true;
  const Finally done([this] { collecting_ = false; });
  const Instant deadline = after(service_.limits.read_timeout);
  const uint64_t enough = std::min(kSmallBodyBytes, service_.limits.max_body_bytes);
  while (!reader_.done() && body_->size() <= enough) co_await read_more(deadline);
  co_return *body_;
}

Task<std::shared_ptr<const std::string>> Exchange::peek_body() {
  const uint64_t max_bytes = service_.limits.max_body_bytes;
  if (body_bytes() > max_bytes) refuse_body(max_bytes);
  if (body_taken_ || body_bytes().value_or(0) <= kSmallBodyBytes) co_await peek_start();
  if (!reader_.done() && body_->size() <= max_bytes) co_await read_large_body(body_bytes().value_or(max_bytes));
  if (body_->size() > max_bytes) refuse_body(max_bytes);
  co_return body_;
}

Task<> Exchange::read_large_body(uint64_t most_bytes) {
  collecting_ = true;
  const Finally done([this] { collecting_ = false; });
  const Duration timeout = service_.limits.read_timeout;
  share_ = {};
  share_ = co_await service_.bodies.take(most_bytes, after(timeout));
  if (share_.bytes() == 0) {
    throw HttpError(503, "the bodies of other requests fill the server's buffers (limits.max_buffered)", "server_busy");
  }
  body_->reserve(most_bytes + (body_bytes() ? 0 : kSmallBodyBytes));
  ask_for_body();
  reader_.take_body(*body_);

  // An upload that could not end in time at its present pace gives way, if others are waiting.
  const Instant deadline = after(timeout);
  const double least_bytes = static_cast<double>(most_bytes) * to_ms(kPaceInterval) / to_ms(timeout);
  Instant next_look = after(kPaceInterval);
  size_t size_at_look = body_->size();
  while (!reader_.done() && body_->size() <= most_bytes) {
    co_await service_.bulk_turns.wait();
    const bool stirred = co_await client_.wait_for_input(std::min(next_look, deadline));
    if (Clock::now() >= next_look) {
      if (!stirred && service_.bodies.waiting() > 0 &&
          static_cast<double>(body_->size() - size_at_look) < least_bytes) {
        throw HttpError(408, "the request's body came too slowly, while others waited for its room", "request_timeout");
      }
      next_look = after(kPaceInterval);
      size_at_look = body_->size();
    }
    if (stirred || Clock::now() >= deadline) co_await read_more(deadline);
  }
  if (body_->size() < most_bytes / 2) body_->shrink_to_fit();
  share_.shrink_to(body_->capacity());
}

Task<std::string> Exchange::read_body() {
  co_await peek_body();
  body_taken_ = !body_->empty();
  co_return std::exchange(*body_, {});
}

void Exchange::release_body() {
  if (!body_->empty()) body_taken_ = true;
  std::string().swap(*body_);
  share_ = {};
}

Digest Exchange::fingerprint() {
  if (fingerprint_) return *fingerprint_;
  const std::string_view body = *body_;
  const bool whole = reader_.done() && !body_taken_;
  if (!whole && body.size() < kSmallBodyBytes) return fingerprint_.emplace(Digest{random_u64()});
  const std::string_view end = whole ? body.substr(body.size() - std::min(body.size(), kSmallBodyBytes)) : "";
  const Digest line =
      hash_text(formatted("{} {} {}", method(), target(), body_bytes().value_or(whole ? body.size() : 0)));
  const Digest start = hash_bytes(std::as_bytes(std::span(body.substr(0, kSmallBodyBytes))), line.low);
  return fingerprint_.emplace(hash_bytes(std::as_bytes(std::span(end)), start.low));
}

void Exchange::ask_for_body() {
  if (!std::exchange(wants_continue_, false) || reader_.arrived() || begun() || probed_) return;
  client_.queue("HTTP/1.1 100 Continue\r\n\r\n");
  client_.flush();
}

Task<> Exchange::read_more(Instant deadline) {
  ask_for_body();
  return reader_.read_body(*body_, deadline);
}

bool Exchange::answered() const { return ended_ || (journal && journal->complete()); }

void Exchange::probe_client() {
  if (!probed_ && !ended_ && (!begun() || chunked_)) {
    probed_ = true;
    client_.queue(begun() ? "0" : kStatusLineStart);  // a leading zero of the next chunk's size
    client_.flush();
  }
  client_.look_for_reset();
}

void Exchange::respond(int status, std::string_view content_type, std::string_view body, const Headers& extra) {
  queue_head(status, with_content_type(extra, content_type), body.size());
  queue_body(body);
  end();
}

void Exchange::refuse(int status, std::string_view message, std::string_view code, const Headers& extra) {
  respond(status, "application/json", error_body(status, message, code), extra);
}

HttpError Exchange::error_for(const std::exception& thrown) const {
  if (const auto* error = dynamic_cast<const HttpError*>(&thrown)) return *error;
  if (const auto* error = dynamic_cast<const Error*>(&thrown); error && error->kind() == Error::Kind::kBadInput) {
    return {400, error->what(), ""};
  }
  const std::string id = formatted("{:016x}", random_u64());
  log_error("cannot answer {} {:.200} (id {}): {}", method(), path(), id, thrown.what());
  if (dynamic_cast<const std::bad_alloc*>(&thrown) != nullptr) {
    return {503, formatted("the server has no memory for this request (id {})", id), "server_busy"};
  }
  return {500, formatted("the server could not answer this request (id {})", id), ""};
}

void Exchange::fail_with(const HttpError& error) {
  if (!begun()) {
    const bool busy = std::string_view(error.code()) == "server_busy";
    refuse(error.status(), error.what(), error.code(), busy ? Headers{{"Retry-After", "1"}} : Headers{});
  } else if (sends_events_ && !ended_) {
    // Anthropic's clients skip an event that has no name.
    const char* name = path().ends_with("/v1/messages") ? "event: error\n" : "";
    queue_body(formatted("{}data: {}\n\n", name, error_body(error.status(), error.what(), error.code())));
    end();
  }
}

void Exchange::begin(int status, std::string_view content_type, const Headers& extra) {
  queue_head(status, with_content_type(extra, content_type), std::nullopt);
  if (body_taken_) release_body();
  client_.flush();
}

void Exchange::write(std::string_view bytes) {
  if (client_.unsent().size() > kMostUnsentBytes) client_.abort();
  queue_body(bytes);
  client_.flush();
}

void Exchange::end() {
  if (!begun()) fail("the response to {} {} was ended before it had begun", method(), path());
  if (!std::exchange(ended_, true) && chunked_) client_.queue_chunk({});
  client_.flush();
  if (copy_ && !copy_->body.empty()) copy_->keep(std::exchange(copy_->body, {}));
}

void Exchange::queue_body(std::string_view bytes) {
  if (bytes.empty() || !sends_body_ || ended_) return;
  body_begun_ = true;
  if (copy_ && copy_->body.append(bytes).size() > copy_->max_bytes) copy_.reset();
  if (chunked_) {
    client_.queue_chunk(bytes);
  } else {
    client_.queue(bytes);
  }
}

std::string Exchange::stand_in_head() const {
  const MessageHead& request = reader_.head();
  std::string head = formatted("{} {} HTTP/1.{}\r\nContent-Length: 0\r\nConnection: {}\r\n", method(), target(),
                               request.http_1_0 ? 0 : 1, request.keep_alive ? "keep-alive" : "close");
  if (const auto origin = header("Origin")) append_header(head, "Origin", *origin);
  if (probed_) append_header(head, kProbedHeader, "1");
  return head + "\r\n";
}

void Exchange::begin_again() {
  plan_response(200, std::nullopt);
  sends_events_ = true;
}

void Exchange::plan_response(int status, std::optional<uint64_t> body_bytes) {
  const MessageHead& request = reader_.head();
  status_ = status;
  begun_at_ = Clock::now();
  sends_body_ = has_body(status) && request.method != "HEAD";
  chunked_ = sends_body_ && !body_bytes && !request.http_1_0;
  const bool ends_by_closing = sends_body_ && !body_bytes && !chunked_;
  // The next request cannot be found behind a body that has not been read.
  keep_alive_ = request.keep_alive && reader_.arrived() && !ends_by_closing && !service_.closing &&
                !last_of_connection_ && status != kSwitchingProtocols;
}

void Exchange::queue_head(int status, const Headers& headers, std::optional<uint64_t> body_bytes) {
  if (begun()) fail("{} {} has been answered already", method(), path());
  std::string head = status_line(status);
  for (const auto& [name, value] : headers) append_header(head, name, value);
  if (!find_header(headers, "Date")) append_header(head, "Date", http_date());
  if (!find_header(headers, "Access-Control-Allow-Origin")) {
    for (const auto& [name, value] : notes.cors_headers) append_header(head, name, value);
  }
  const std::string type = body_bytes ? "" : media_type(headers);
  if ((type == kEventStream || type == "application/x-ndjson") && !find_header(headers, "X-Accel-Buffering")) {
    append_header(head, "X-Accel-Buffering", "no");  // nginx would deliver the stream in lumps
  }
  if (probed_) head.erase(0, kStatusLineStart.size());

  plan_response(status, body_bytes);
  const bool compressed = find_header(headers, "Content-Encoding").has_value();
  sends_events_ = type == kEventStream && !compressed;
  if (compressed) copy_.reset();
  if (has_body(status) && body_bytes) append_header(head, "Content-Length", std::to_string(*body_bytes));
  if (chunked_) append_header(head, "Transfer-Encoding", "chunked");
  if (status == kSwitchingProtocols) {
    append_header(head, "Connection", "Upgrade");
  } else if (!keep_alive_ || reader_.head().http_1_0) {
    append_header(head, "Connection", keep_alive_ ? "keep-alive" : "close");
  }
  client_.queue(head += "\r\n");
}

}  // namespace stoker
