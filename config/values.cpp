#include "config/values.h"

#include <arpa/inet.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"
#include "config/config.h"
#include "config/keys.h"

namespace stoker {
namespace {

constexpr std::array kRouteNames{"standby", "parked", "snapshot", "cold"};
constexpr std::string_view kDigits = "0123456789";

std::optional<std::array<uint8_t, 16>> as_ipv6(const std::string& host) {
  const std::string spelled = host.find(':') == std::string::npos ? "::ffff:" + host : host;
  std::array<uint8_t, 16> address{};
  const bool ipv4_in_part = spelled != host && std::ranges::count(host, '.') != 3;
  if (ipv4_in_part || ::inet_pton(AF_INET6, spelled.c_str(), address.data()) != 1) return std::nullopt;
  return address;
}

bool consists_of(std::string_view text, std::string_view letters) {
  return !text.empty() && text.find_first_not_of(letters) == std::string_view::npos;
}

std::optional<uint16_t> small_number(std::string_view text) {
  uint16_t number = 0;
  if (!consists_of(text, kDigits) ||
      std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
    return std::nullopt;
  }
  return number;
}

bool is_host(const std::string& host) {
  in6_addr ignored{};
  if (host.find(':') != std::string::npos) {
    return ::inet_pton(AF_INET6, host.substr(0, host.find('%')).c_str(), &ignored) == 1;
  }
  if (consists_of(host, "0123456789.")) return ::inet_pton(AF_INET, host.c_str(), &ignored) == 1;
  return consists_of(to_lower(host), "abcdefghijklmnopqrstuvwxyz0123456789.-_");
}

}  // namespace

std::string_view to_string(Route route) { return kRouteNames.at(static_cast<size_t>(route)); }

std::vector<Route> parse_routes(std::string_view text) {
  std::vector<Route> routes;
  for (const std::string_view name : split(text, ',')) {
    const auto route = static_cast<Route>(choose(trim(name), {kRouteNames.begin(), kRouteNames.end()}));
    if (std::ranges::count(routes, route) > 0) fail_input("the route {} is named twice", to_string(route));
    routes.push_back(route);
  }
  return routes;
}

std::string parse_device(std::string_view text) {
  std::string device = to_lower(trim(text));
  if (device == "auto" || device == "cpu") return device;
  if (device == "cuda") return "cuda:0";
  if (device.starts_with("gpu-") && consists_of(device.substr(4), "0123456789abcdef-")) return "GPU" + device.substr(3);
  const std::vector<std::string_view> parts = split(device, ':');
  if (parts.size() == 2 && (parts[0] == "cpu" || parts[0] == "cuda")) {
    if (const std::optional<uint16_t> index = small_number(parts[1])) return formatted("{}:{}", parts[0], *index);
  }
  fail_input(R"("{}" is not a device; write "auto", "cpu", "cuda:N" or "GPU-<uuid>"{})", text,
             suggestion(device, {"auto", "cpu", "cuda:0"}));
}

std::string to_string(const ListenAddress& address) {
  const bool v6 = address.host.find(':') != std::string::npos;
  return v6 ? formatted("[{}]:{}", address.host, address.port) : formatted("{}:{}", address.host, address.port);
}

ListenAddress parse_listen_address(std::string_view text) {
  std::string_view host = trim(text);
  if (host.starts_with("http://")) host.remove_prefix(std::string_view("http://").size());
  if (host.ends_with('/')) host.remove_suffix(1);

  ListenAddress address;
  std::optional<uint16_t> port = address.port;
  const size_t colon = host.rfind(':');
  if (host.empty() || consists_of(host, kDigits)) {
    port = small_number(std::exchange(host, {}));
  } else if (colon != std::string_view::npos && (colon == host.find(':') || host[colon - 1] == ']')) {
    port = small_number(host.substr(colon + 1));
    host = host.substr(0, colon);
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (!host.empty()) address.host = host;
  if (!port || !is_host(address.host)) {
    fail_input(R"("{}" is not an address; write it like "127.0.0.1:8000" or "[::1]:8000", with a port up to 65535)",
               text);
  }
  address.port = *port;
  return address;
}

Readiness parse_readiness(std::string_view text) {
  constexpr std::string_view kLog = "log:";
  if (text.starts_with('/')) return {Readiness::Kind::kHttp, parse_url_path(text)};
  if (text.starts_with(kLog) && text != kLog) return {Readiness::Kind::kLog, std::string(text.substr(kLog.size()))};
  if (to_lower(text) == "tcp") return {Readiness::Kind::kTcp};
  if (to_lower(text) == "notify") return {Readiness::Kind::kNotify};
  fail_input(R"("{}" is not a sign of readiness; write a path like "/health", "tcp", "notify" or "log:TEXT"{})", text,
             suggestion(text, {"tcp", "notify", "/health"}));
}

bool means_fp8(std::string_view quantize) { return choose(quantize, {"none", "fp8"}) == 1; }

int parse_signal(std::string_view text) {
  constexpr std::array kSignals{SIGTERM, SIGINT, SIGQUIT, SIGHUP, SIGKILL, SIGUSR1, SIGUSR2, SIGWINCH};
  const Names names{"SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGWINCH"};
  if (const std::optional<uint16_t> number = small_number(text); number && std::ranges::count(kSignals, *number) > 0) {
    return *number;
  }
  return kSignals.at(choose(to_lower(text).starts_with("sig") ? std::string(text) : formatted("SIG{}", text), names));
}

std::string parse_url_path(std::string_view text) {
  if (!text.starts_with('/')) fail_input(R"("{}" must be a path that starts with "/", without a host)", text);
  if (!std::ranges::all_of(text, [](unsigned char byte) { return byte > ' ' && byte < 0x7f; })) {
    fail_input(R"("{}" must have its spaces and other special characters percent-encoded)", text);
  }
  return std::string(text);
}

std::string parse_path_prefix(std::string_view text) {
  std::string prefix = parse_url_path(text);
  prefix.erase(prefix.find_last_not_of('/') + 1);
  if (prefix.empty() || prefix.find_first_of("?#") != std::string::npos) {
    fail_input(R"("{}" must be a path like "/embed")", text);
  }
  return prefix;
}

std::string parse_origin(std::string_view text) {
  std::string origin = to_lower(trim(text));
  if (origin.ends_with('/')) origin.pop_back();
  const size_t scheme_end = origin.find("://");
  const bool host_alone =
      scheme_end != std::string::npos && origin.find_first_of("/?#* ", scheme_end + 3) == std::string::npos;
  if (origin != "*" && !host_alone) {
    fail_input(R"("{}" is not an origin; write it like "https://example.com:8080", with no path, or "*" for all)",
               text);
  }
  // Browsers leave the scheme's own port out.
  if ((origin.starts_with("http:") && origin.ends_with(":80")) ||
      (origin.starts_with("https:") && origin.ends_with(":443"))) {
    origin.erase(origin.rfind(':'));
  }
  return origin;
}

Network parse_network(std::string_view text) {
  const std::string_view given = trim(text);
  const size_t slash = given.find('/');
  const std::string host(given.substr(0, slash));
  const int own_bits = host.find(':') == std::string::npos ? 32 : 128;
  int bits = own_bits;
  if (slash != std::string_view::npos) {
    const std::string_view digits = given.substr(slash + 1);
    bits = consists_of(digits, kDigits) && digits.size() <= 3 ? std::stoi(std::string(digits)) : -1;
  }
  const auto address = as_ipv6(host);
  if (!address || bits < 0 || bits > own_bits) {
    fail_input(R"("{}" is not an address like "127.0.0.1" or a network like "10.0.0.0/8")", text);
  }
  return {*address, 128 - own_bits + bits};
}

bool Network::holds(const std::string& numeric_address) const {
  const auto other = as_ipv6(numeric_address);
  for (int bit = 0; other && bit < prefix_bits; ++bit) {
    if (((address.at(bit / 8) ^ other->at(bit / 8)) & (0x80 >> bit % 8)) != 0) return false;
  }
  return other.has_value();
}

}  // namespace stoker
