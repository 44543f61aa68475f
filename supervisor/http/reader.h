#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/units.h"
#include "supervisor/http/message.h"
#include "supervisor/http/stream.h"

namespace stoker {

inline constexpr uint64_t kMaxResponseHeaderBytes = kMiB;

struct MessageHead {
  std::string method;  // of a request
  std::string target;  // of a request
  int status = 0;      // of a response
  Headers headers;
  std::optional<uint64_t> content_length;
  bool chunked = false;
  bool http_1_0 = false;
  bool keep_alive = false;
  bool upgrade = false;
};

// Reads one HTTP/1 message from a stream, which must outlive it, and leaves there whatever follows. Throws an
// HttpError for a message that is malformed, cut short, too large or late.
class MessageReader {
 public:
  enum class Kind : uint8_t { kRequest, kResponse, kResponseToHead };

  static Kind response_to(std::string_view method) {
    return method == "HEAD" ? Kind::kResponseToHead : Kind::kResponse;
  }

  MessageReader(Stream& stream, Kind kind, uint64_t max_header_bytes);
  ~MessageReader();

  // Skips interim responses other than 101.
  Task<> read_head(Instant deadline);
  const MessageHead& head() const;

  // Appends to `into` the part of the body that has been parsed already.
  void take_body(std::string& into);
  // Appends at least one byte of the body to `into`, unless the body has ended.
  Task<> read_body(std::string& into, Instant deadline);
  bool done() const;  // the whole body has been given out

  // Whether the end of the message has arrived, given out or not.
  bool arrived() const;

  // Bytes that would bring a new reader of a request to where this one is. `given_body` is all that was given out.
  std::string replay(std::string_view given_body) const;

 private:
  struct Parser;

  Task<> advance(Instant deadline);

  Stream& stream_;
  std::unique_ptr<Parser> parser_;
};

}  // namespace stoker
