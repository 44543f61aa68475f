#include "supervisor/gateway/incidents.h"

#include "base/hash.h"
#include "base/json.h"

namespace stoker {
namespace {

constexpr auto kIncidentLifetime = std::chrono::minutes(1);

std::string plain_reason(std::string_view code, WorkerState state) {
  const std::string_view word = state == WorkerState::kBackoff ? "backing off" : to_string(state);
  if (code == "hold_timeout") return formatted("is {}, and could not take the request within its hold_timeout", word);
  if (code == "request_timeout") return "did not finish the request within its request_timeout";
  if (code == "request_kills_worker") return "failed on this request, also when the request ran alone";
  if (code != "worker_unavailable") return "could not finish the request";
  if (state == WorkerState::kReady) return "had to drop the request; send it again";
  return state == WorkerState::kFailed ? "has failed" : formatted("is {}", word);
}

}  // namespace

HttpError Incidents::for_client(const std::string& worker, WorkerState state, const HttpError& error) {
  std::erase_if(recent_, [](const auto& entry) { return entry.second.expiry < Clock::now(); });
  const auto [entry, added] = recent_.try_emplace({worker, error.what()});
  Recent& recent = entry->second;
  if (added) {
    recent = {formatted("{:016x}", random_u64()), after(kIncidentLifetime)};
    events_.record(worker, "request_failed", LogLevel::kWarning,
                   formatted("a request failed (id {}): {}", recent.id, error.what()),
                   {{"id", recent.id}, {"status", error.status()}, {"code", error.code()}});
  }
  return {error.status(), formatted("the worker {} {} (id {})", worker, plain_reason(error.code(), state), recent.id),
          error.code()};
}

}  // namespace stoker
