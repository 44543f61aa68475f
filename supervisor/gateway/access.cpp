#include "supervisor/gateway/access.h"

#include <algorithm>

#include "base/text.h"

namespace stoker {
namespace {

// Takes time that depends on the lengths alone.
bool same_secret(std::string_view given, std::string_view secret) {
  unsigned difference = given.size() == secret.size() ? 0 : 1;
  for (size_t i = 0; i < given.size(); ++i)
    difference |= static_cast<unsigned char>(given[i] ^ secret[i % secret.size()]);
  return difference == 0;
}

// The key that a header offers, if it is of a kind that can.
std::string_view offered_key(std::string_view name, std::string_view value) {
  constexpr std::string_view kScheme = "bearer ";
  if (name == "x-api-key") return value;
  if (name != "authorization" || to_lower(value.substr(0, kScheme.size())) != kScheme) return {};
  return trim(value.substr(kScheme.size()));
}

void note_keys(const std::vector<std::string>& keys, Exchange& exchange) {
  for (const auto& [spelled, value] : exchange.headers()) {
    const std::string name = to_lower(spelled);
    const std::string_view offered = offered_key(name, value);
    const auto matches = [offered](const std::string& key) { return same_secret(offered, key); };
    if (std::ranges::count_if(keys, matches) > 0) exchange.notes.own_headers.push_back(name);
  }
}

void note_origin(const std::vector<std::string>& allowed, Exchange& exchange) {
  const std::optional<std::string_view> origin = exchange.header("Origin");
  if (!origin || (std::ranges::count(allowed, "*") == 0 && std::ranges::count(allowed, to_lower(*origin)) == 0)) return;
  exchange.notes.cors_headers = {{"Access-Control-Allow-Origin", std::string(*origin)},
                                 {"Access-Control-Expose-Headers", "*"},
                                 {"Vary", "Origin"}};
}

}  // namespace

void note_access(const Config& config, Exchange& exchange) {
  if (!config.api_keys.empty()) note_keys(config.api_keys, exchange);
  if (!config.allowed_origins.empty()) note_origin(config.allowed_origins, exchange);
  if (config.trusted_proxies.empty()) return;
  const auto holds_peer = [peer = exchange.peer()](const Network& network) { return network.holds(peer); };
  exchange.notes.from_trusted_proxy = std::ranges::any_of(config.trusted_proxies, holds_peer);
}

bool has_key(const Config& config, const Exchange& exchange) {
  return config.api_keys.empty() || !exchange.notes.own_headers.empty();
}

bool is_preflight(const Exchange& exchange) {
  return exchange.method() == "OPTIONS" && exchange.header("Origin") &&
         exchange.header("Access-Control-Request-Method") && exchange.body_bytes() == 0 && !exchange.header("Upgrade");
}

void allow_preflight(Exchange& exchange) {
  Headers headers{{"Access-Control-Max-Age", "600"}, {"Vary", "Origin, Access-Control-Request-Headers"}};
  for (const auto& [asked, allowed] : {std::pair{"Origin", "Access-Control-Allow-Origin"},
                                       {"Access-Control-Request-Method", "Access-Control-Allow-Methods"},
                                       {"Access-Control-Request-Headers", "Access-Control-Allow-Headers"}}) {
    if (const auto value = exchange.header(asked)) headers.emplace_back(allowed, *value);
  }
  exchange.respond(204, "", "", headers);
}

}  // namespace stoker
