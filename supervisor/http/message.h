#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace stoker {

inline constexpr int kSwitchingProtocols = 101;
inline constexpr std::string_view kEventStream = "text/event-stream";

// Whether a response with this status can have a body.
constexpr bool has_body(int status) { return status >= 200 && status != 204 && status != 304; }

// Names and values, in the order and case in which they were sent.
using Headers = std::vector<std::pair<std::string, std::string>>;

// The first value of that name, in any case. It points into `headers`.
std::optional<std::string_view> find_header(const Headers& headers, std::string_view name);

size_t count_headers(const Headers& headers, std::string_view name);

// The items of the comma-separated lists in all headers of that name, in lower case.
std::set<std::string> header_tokens(const Headers& headers, std::string_view name);

// The Content-Type without its parameters, in lower case.
std::string media_type(const Headers& headers);

// Appends a line to a message's head. Throws an Error rather than let a name or value end the line early.
void append_header(std::string& head, std::string_view name, std::string_view value);

// A request's first line. Throws an Error if the method or target would break it.
std::string request_line(std::string_view method, std::string_view target);
std::string status_line(int status);

// {"error": {"message", "type", "param", "code"}}, as OpenAI's clients expect it. An empty code becomes null.
std::string error_body(int status, std::string_view message, std::string_view code = {});

// The paths of Stoker's own health checks, which are answered even while other requests wait or are turned away.
bool is_health_check(std::string_view method, std::string_view path);

// An Error that knows how to answer the request that caused it.
class HttpError : public Error {
 public:
  HttpError(int status, const std::string& message, const char* code)
      : Error(message, Kind::kBadInput), status_(status), code_(code) {}

  int status() const { return status_; }
  const char* code() const { return code_; }

 private:
  int status_;
  const char* code_;  // a literal
};

}  // namespace stoker
