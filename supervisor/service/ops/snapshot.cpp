// How a worker gets its snapshot and its spares while it serves.

#include "base/json.h"
#include "supervisor/policy/routes.h"
#include "supervisor/service/ops/ops.h"

namespace stoker {
namespace {

// After this many failures in a row, or on bad input, the waits between tries begin at a minute.
constexpr int kQuickTries = 3;
constexpr Duration kSlowRetry = std::chrono::minutes(1);

}  // namespace

Task<Json> create_snapshot(Service& service) {
  try {
    co_await until_serving(service, 1);
    co_return co_await service.current->routes().take_snapshot(true);
  } catch (const Error& error) {
    throw Error(formatted("cannot take a snapshot of {}: {}", service.config.name, error.what()), error.kind());
  }
}

Task<> keep_up(Service& service, Upkeep upkeep) {
  Version& version = *service.current;
  const std::string_view what = std::array{"standby", "snapshot", "parked spare"}.at(static_cast<size_t>(upkeep));
  co_await version.instances.until_dead_are_gone();
  try {
    if (upkeep == Upkeep::kSnapshot) {
      co_await version.routes().take_snapshot(false);
    } else {
      const auto role = upkeep == Upkeep::kStandby ? Instance::Role::kStandby : Instance::Role::kParked;
      Attempt attempt;
      Claim spare = co_await version.routes().bring_up(role, attempt);
      log_info("{}: pid {} is a {}, by the {} route, after {}", service.config.name, spare->pid(), what,
               to_string(attempt.route), format_duration(attempt.phases.total()));
      spare.release();
    }
    service.state.upkeep_failures.erase(upkeep);
  } catch (const std::runtime_error& error) {
    const int quick_tries = upkeep == Upkeep::kSnapshot ? kQuickTries : service.config.restart_limit + 1;
    const auto* ours = dynamic_cast<const Error*>(&error);
    UpkeepFailures& failures = service.state.upkeep_failures[upkeep];
    const bool hopeless = ours != nullptr && ours->kind() == Error::Kind::kBadInput;
    failures.in_a_row = std::max(failures.in_a_row + 1, hopeless ? quick_tries : 0);
    failures.retry_at =
        after(failures.in_a_row < quick_tries ? backoff(failures.in_a_row + 1, service.config.restart_backoff)
                                              : backoff(failures.in_a_row - quick_tries + 2, kSlowRetry));
    if (std::exchange(failures.last, error.what()) == error.what()) co_return;
    service.surroundings.record(upkeep == Upkeep::kSnapshot ? "snapshot_failed" : "spare_failed", LogLevel::kWarning,
                                formatted("cannot make a {}: {}", what, error.what()), Json::object());
  }
}

}  // namespace stoker
