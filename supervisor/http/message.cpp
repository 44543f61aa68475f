#include "supervisor/http/message.h"

#include <llhttp.h>

#include <algorithm>
#include <cctype>

#include "base/json.h"
#include "base/text.h"

namespace stoker {
namespace {

bool same_name(std::string_view left, std::string_view right) {
  return std::ranges::equal(left, right,
                            [](unsigned char a, unsigned char b) { return std::tolower(a) == std::tolower(b); });
}

bool is_word(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char byte) { return byte > ' ' && byte != 0x7f; });
}

// "Not Found" for 404, and nothing for a status that has no name.
std::string reason_phrase(int status) {
#define STOKER_STATUS_NAME(code, name, text) {code, #text},
  static constexpr std::pair<int, std::string_view> kNames[] = {HTTP_STATUS_MAP(STOKER_STATUS_NAME)};
#undef STOKER_STATUS_NAME
  if (status == 200) return "OK";
  const auto* known = std::ranges::find(kNames, status, &std::pair<int, std::string_view>::first);
  if (known == std::end(kNames)) return "";
  std::string phrase;
  for (const std::string_view word : split(known->second, '_')) {
    phrase += formatted("{}{}{}", phrase.empty() ? "" : " ", word.front(), to_lower(word.substr(1)));
  }
  return phrase;
}

const char* error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 429) return "rate_limit_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

}  // namespace

std::optional<std::string_view> find_header(const Headers& headers, std::string_view name) {
  for (const auto& [key, value] : headers) {
    if (same_name(key, name)) return value;
  }
  return std::nullopt;
}

size_t count_headers(const Headers& headers, std::string_view name) {
  return std::ranges::count_if(headers, [name](const auto& header) { return same_name(header.first, name); });
}

std::set<std::string> header_tokens(const Headers& headers, std::string_view name) {
  std::set<std::string> tokens;
  for (const auto& [key, value] : headers) {
    if (!same_name(key, name)) continue;
    for (const std::string_view token : split(value, ',')) tokens.insert(to_lower(trim(token)));
  }
  return tokens;
}

std::string media_type(const Headers& headers) {
  const std::string_view value = find_header(headers, "Content-Type").value_or("");
  return to_lower(trim(value.substr(0, value.find(';'))));
}

void append_header(std::string& head, std::string_view name, std::string_view value) {
  constexpr std::string_view kLineBreakers("\r\n\0", 3);
  if (!is_word(name) || name.find(':') != std::string_view::npos ||
      value.find_first_of(kLineBreakers) != std::string_view::npos) {
    fail("cannot send the header \"{}\": it holds a character that HTTP forbids", one_line(name));
  }
  head.append(name).append(": ").append(value).append("\r\n");
}

std::string request_line(std::string_view method, std::string_view target) {
  if (!is_word(method) || !is_word(target)) {
    fail("cannot send \"{} {}\": a method or path holds no spaces or control characters", one_line(method),
         one_line(target));
  }
  return formatted("{} {} HTTP/1.1\r\n", method, target);
}

std::string status_line(int status) { return formatted("HTTP/1.1 {} {}\r\n", status, reason_phrase(status)); }

bool is_health_check(std::string_view method, std::string_view path) {
  return (method == "GET" || method == "HEAD") &&
         (path == "/health" || path == "/health/live" || has_path_prefix(path, "/health/ready"));
}

std::string error_body(int status, std::string_view message, std::string_view code) {
  return formatted(R"({{"error":{{"message":{},"type":"{}","param":null,"code":{}}}}})", to_text(Json(message)),
                   error_type(status), code.empty() ? "null" : to_text(Json(code)));
}

}  // namespace stoker
