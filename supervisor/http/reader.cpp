#include "supervisor/http/reader.h"

#include <llhttp.h>

#include "base/text.h"

namespace stoker {
namespace {

// Each costs more to keep than its text does.
constexpr size_t kMostRequestHeaders = 256;

// "http://host/path?query" means "/path?query".
void drop_authority(std::string& target) {
  const size_t scheme_end = target.find("://");
  if (target.starts_with('/') || scheme_end == std::string::npos) return;
  target.erase(0, target.find_first_of("/?", scheme_end + 3));
  if (!target.starts_with('/')) target.insert(0, 1, '/');
}

}  // namespace

// llhttp's callbacks. They cannot throw through C, so they leave an error in `refusal` instead.
struct MessageReader::Parser {
  static Parser& of(llhttp_t* http) { return *static_cast<Parser*>(http->data); }

  template <auto callback, typename... Part>
  static int call(llhttp_t* http, Part... part) {
    try {
      if constexpr (sizeof...(part) == 0) {
        return (of(http).*callback)();
      } else {
        return (of(http).*callback)({part...});
      }
    } catch (const std::bad_alloc&) {
      of(http).out_of_memory = true;
      return -1;
    }
  }

  static llhttp_settings_t make_settings() {
    llhttp_settings_t settings;
    llhttp_settings_init(&settings);
    settings.on_url = call<&Parser::on_target>;
    settings.on_header_field = call<&Parser::on_name>;
    settings.on_header_field_complete = call<&Parser::on_name_end>;
    settings.on_header_value = call<&Parser::on_value>;
    settings.on_headers_complete = call<&Parser::on_head_end>;
    settings.on_chunk_header = call<&Parser::on_chunk_header>;
    settings.on_body = call<&Parser::on_body>;
    settings.on_message_complete = call<&Parser::on_end>;
    return settings;
  }

  Parser(Kind message_kind, uint64_t header_limit) : kind(message_kind), max_header_bytes(header_limit) {
    static const llhttp_settings_t settings = make_settings();
    llhttp_init(&http, kind == Kind::kRequest ? HTTP_REQUEST : HTTP_RESPONSE, &settings);
    http.data = this;
  }

  const char* noun() const { return kind == Kind::kRequest ? "request" : "response"; }

  int refuse(int status, const std::string& message, const char* code) {
    refusal.emplace(status, message, code);
    return -1;
  }

  int count_header_bytes(size_t bytes) {
    header_bytes += bytes;
    return header_bytes <= max_header_bytes ? 0 : refuse_size();
  }

  int refuse_size() {
    return refuse(431, formatted("the {}'s headers are larger than {}", noun(), format_bytes(max_header_bytes)),
                  "headers_too_large");
  }

  int on_target(std::string_view part) {
    head.target += part;
    return count_header_bytes(part.size());
  }

  // Fields that follow the head are trailers, which are counted and dropped.
  int on_name(std::string_view part) {
    if (!has_head) {
      if (!std::exchange(in_name, true)) head.headers.emplace_back();
      head.headers.back().first += part;
    }
    return count_header_bytes(part.size());
  }

  int on_name_end() {
    in_name = false;
    if (kind == Kind::kRequest && head.headers.size() > kMostRequestHeaders) {
      return refuse(431, formatted("the request has more than {} headers", kMostRequestHeaders), "headers_too_large");
    }
    return count_header_bytes(std::string_view(": \r\n").size());
  }

  int on_value(std::string_view part) {
    if (!has_head && !head.headers.empty()) head.headers.back().second += part;
    return count_header_bytes(part.size());
  }

  int on_head_end() {
    constexpr int kSkipBody = 1;
    if (http.http_major != 1) return refuse(505, "only HTTP/1.0 and HTTP/1.1 are spoken here", "http_version");
    if (http.status_code / 100 == 1 && http.status_code != kSwitchingProtocols) {
      head = {};
      return kSkipBody;
    }
    const std::set<std::string> codings = header_tokens(head.headers, "Transfer-Encoding");
    if (codings.size() > codings.count("chunked")) {
      return refuse(501, formatted("the {} has a transfer coding other than chunked", noun()), "transfer_coding");
    }
    finish_head();
    return kind == Kind::kResponseToHead || (kind == Kind::kResponse && !has_body(head.status)) ? kSkipBody : 0;
  }

  void finish_head() {
    has_head = true;
    for (auto& [name, value] : head.headers) value.erase(value.find_last_not_of(" \t") + 1);
    if (kind == Kind::kRequest) head.method = llhttp_method_name(static_cast<llhttp_method_t>(http.method));
    drop_authority(head.target);
    head.status = http.status_code;
    if ((http.flags & F_CONTENT_LENGTH) != 0) head.content_length = http.content_length;
    head.chunked = (http.flags & F_CHUNKED) != 0;
    head.http_1_0 = http.http_minor == 0;
    head.keep_alive = llhttp_should_keep_alive(&http) != 0;
    head.upgrade = http.upgrade != 0;
  }

  int on_chunk_header() {
    chunk_left = http.content_length;
    return 0;
  }

  int on_body(std::string_view part) {
    body += part;
    if (head.chunked) chunk_left -= part.size();
    chunk_left_after_body = chunk_left;
    has_body_bytes = true;
    body_end = part.data() + part.size();
    return 0;
  }

  int on_end() {
    if (!has_head) return 0;  // of an interim response
    has_end = true;
    return HPE_PAUSED;
  }

  // Parses up to the end of the message, and gives the number of bytes used.
  size_t feed(std::string_view bytes) {
    body_end = nullptr;
    const llhttp_errno_t result = llhttp_execute(&http, bytes.data(), bytes.size());
    if (result == HPE_OK || has_end) {
      const size_t used = result == HPE_OK ? bytes.size() : llhttp_get_error_pos(&http) - bytes.data();
      if (kind == Kind::kRequest) keep_framing(bytes.substr(0, used));
      return used;
    }
    if (out_of_memory) throw std::bad_alloc();
    if (refusal) throw HttpError(*refusal);
    throw HttpError(400, formatted("the {} is not valid HTTP: {}", noun(), llhttp_get_error_reason(&http)),
                    "invalid_http");
  }

  // The limit is for what llhttp skips without a callback: blank lines, spaces and the extensions of chunks.
  void keep_framing(std::string_view used) {
    if (body_end != nullptr) {
      framing.clear();
      used.remove_prefix(body_end - used.data());
    }
    framing += used;
    if (framing.size() > 2 * max_header_bytes && refuse_size() != 0) throw HttpError(*refusal);
  }

  llhttp_t http{};
  Kind kind;
  uint64_t max_header_bytes;
  uint64_t header_bytes = 0;
  MessageHead head;
  std::string body;                // parsed, and not yet given out
  std::string framing;             // as sent: what followed the body's latest byte, or all if there was none
  const char* body_end = nullptr;  // within the bytes being fed
  uint64_t chunk_left = 0;
  uint64_t chunk_left_after_body = 0;  // as it was at the body's latest byte
  bool has_body_bytes = false;
  bool out_of_memory = false;
  bool in_name = false;
  bool has_head = false;
  bool has_end = false;
  std::optional<HttpError> refusal;
};

MessageReader::MessageReader(Stream& stream, Kind kind, uint64_t max_header_bytes)
    : stream_(stream), parser_(std::make_unique<Parser>(kind, max_header_bytes)) {}

MessageReader::~MessageReader() = default;

Task<> MessageReader::read_head(Instant deadline) {
  while (!parser_->has_head) co_await advance(deadline);
}

const MessageHead& MessageReader::head() const { return parser_->head; }

void MessageReader::take_body(std::string& into) {
  into += parser_->body;
  parser_->body.clear();
}

Task<> MessageReader::read_body(std::string& into, Instant deadline) {
  while (parser_->body.empty() && !arrived()) co_await advance(deadline);
  take_body(into);
}

bool MessageReader::done() const { return arrived() && parser_->body.empty(); }

bool MessageReader::arrived() const { return parser_->has_end; }

std::string MessageReader::replay(std::string_view given_body) const {
  if (!parser_->has_body_bytes) return parser_->framing;
  std::string text = formatted("{} {} HTTP/1.{}\r\n", head().method, head().target, head().http_1_0 ? 0 : 1);
  for (const auto& [name, value] : head().headers) {
    if (to_lower(name) != "expect") text += formatted("{}: {}\r\n", name, value);
  }
  text += "\r\n";
  // The chunks so far become one.
  const uint64_t chunk_bytes = given_body.size() + parser_->body.size() + parser_->chunk_left_after_body;
  if (head().chunked) text += formatted("{:x}\r\n", chunk_bytes);
  return text.append(given_body).append(parser_->body).append(parser_->framing);
}

Task<> MessageReader::advance(Instant deadline) {
  // The clock is read as well, because a peer that never stops sending never makes this wait.
  const bool in_time = co_await stream_.wait_for_input(deadline);
  if (!in_time || Clock::now() > deadline) {
    throw HttpError(408, formatted("the {} did not arrive in time", parser_->noun()), "request_timeout");
  }
  if (!stream_.input().empty()) {
    stream_.consume(parser_->feed(stream_.input()));
    co_return;
  }
  // An orderly close ends a response that has no length; a reset does not.
  if (!stream_.broken()) llhttp_finish(&parser_->http);
  if (!arrived()) {
    throw HttpError(400, formatted("the connection closed before the {} had arrived", parser_->noun()), "invalid_http");
  }
}

}  // namespace stoker
