#include "supervisor/gateway/polls.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "supervisor/gateway/worker_finder.h"

namespace stoker {
namespace {

// The program's own credentials, since its answer may depend on them.
std::string credentials_of(const Exchange& exchange) {
  std::string credentials;
  for (const std::string_view name : {"authorization", "x-api-key", "cookie"}) {
    if (std::ranges::count(exchange.notes.own_headers, name) == 0) credentials += exchange.header(name).value_or("");
    credentials += '\n';
  }
  return credentials;
}

}  // namespace

Poll kind_of_poll(const WorkerConfig& worker, const Exchange& exchange) {
  constexpr std::array kHealthPaths{"/health", "/healthz", "/livez", "/readyz", "/ping", "/v2/health"};
  if (!worker.command || (exchange.method() != "GET" && exchange.method() != "HEAD")) return Poll::kNone;
  const std::string_view path = inner_path(worker, exchange.path());
  if (!is_public(*worker.command, path) || exchange.header("Upgrade")) return Poll::kNone;
  if (path == "/v1/models") return Poll::kModels;
  if (path == "/metrics" || path == "/metrics/") return Poll::kMetrics;
  const auto holds_path = [path](std::string_view prefix) { return has_path_prefix(path, prefix); };
  return std::ranges::any_of(kHealthPaths, holds_path) ? Poll::kHealth : Poll::kNone;
}

void ModelLists::listen(const WorkerConfig& worker, Exchange& exchange) {
  exchange.keep_response(kMiB, [this, &exchange, name = worker.name, command = worker.command](std::string body) {
    if (exchange.status() == 200) by_worker_[name] = {command, credentials_of(exchange), std::move(body)};
  });
}

bool ModelLists::repeat(const WorkerConfig& worker, Exchange& exchange) const {
  const auto found = by_worker_.find(worker.name);
  if (found == by_worker_.end()) return false;
  const Kept& kept = found->second;
  if (kept.command != worker.command || kept.credentials != credentials_of(exchange)) return false;
  exchange.respond(200, "application/json", kept.body);
  return true;
}

}  // namespace stoker
