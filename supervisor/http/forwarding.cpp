#include "supervisor/http/forwarding.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "supervisor/http/stream_journal.h"

namespace stoker {
namespace {

// WSGI servers read an underscore in a name as a dash.
bool describes_the_client(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name.starts_with("x-forwarded-") || name == "forwarded" || name == "x-real-ip";
}

}  // namespace

Headers end_to_end(const Headers& headers) {
  constexpr std::array<std::string_view, 10> kOfOneHop{
      "connection", "content-length",    "expect", "keep-alive", "proxy-authorization", "proxy-connection", "te",
      "trailer",    "transfer-encoding", "upgrade"};
  const std::set<std::string> named = header_tokens(headers, "Connection");
  Headers kept;
  for (const auto& header : headers) {
    const std::string name = to_lower(header.first);
    if (std::ranges::count(kOfOneHop, name) == 0 && !named.contains(name)) kept.push_back(header);
  }
  return kept;
}

Headers headers_for_program(const Exchange& exchange, std::string_view prefix, uint16_t port) {
  Headers headers;
  std::string clients;
  std::string outer_prefix;
  for (auto& header : end_to_end(exchange.headers())) {
    const std::string name = to_lower(header.first);
    if (std::ranges::count(exchange.notes.own_headers, name) > 0 || name == kJournalHeader) continue;
    if (!exchange.notes.from_trusted_proxy && describes_the_client(name)) continue;
    if (name == "x-forwarded-for") {
      clients += header.second + ", ";
    } else if (name == "x-forwarded-prefix") {
      outer_prefix = header.second.substr(0, header.second.find_last_not_of('/') + 1);
    } else {
      headers.push_back(std::move(header));
    }
  }
  const auto unless_given = [&headers](std::string_view name, std::string_view value) {
    if (!value.empty() && !find_header(headers, name)) headers.emplace_back(name, value);
  };
  if (!find_header(headers, "Host")) headers.emplace_back("Host", formatted("127.0.0.1:{}", port));
  unless_given("X-Forwarded-For", clients + exchange.peer());
  unless_given("X-Forwarded-Host", exchange.header("Host").value_or(""));
  unless_given("X-Forwarded-Proto", "http");
  unless_given("X-Forwarded-Prefix", outer_prefix.append(prefix));
  return headers;
}

std::string location_for_client(std::string_view location, std::string_view prefix, std::string_view host,
                                uint16_t port) {
  std::string origin;
  std::string_view path = location;
  if (const size_t slashes = location.find("//");
      slashes != std::string_view::npos && slashes == location.find_first_of("/?#")) {
    const size_t end = std::min(location.find_first_of("/?#", slashes + 2), location.size());
    const std::string authority = to_lower(location.substr(slashes + 2, end - slashes - 2));
    const bool inner = authority == formatted("127.0.0.1:{}", port) || authority == formatted("localhost:{}", port);
    if (!inner && authority != to_lower(host)) return std::string(location);
    if (!inner) origin = location.substr(0, end);
    path.remove_prefix(end);
  } else if (!location.starts_with('/')) {
    return std::string(location);
  }
  // A program that reads X-Forwarded-Prefix, or was told its prefix, has put it there already.
  if (has_path_prefix(path.substr(0, path.find_first_of("?#")), prefix)) prefix = {};
  if (origin.empty() && prefix.empty() && path.starts_with("//")) return std::string(location);  // it would name a host
  return formatted("{}{}{}{}", origin, prefix, path.starts_with('/') ? "" : "/", path);
}

}  // namespace stoker
