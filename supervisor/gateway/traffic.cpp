#include "supervisor/gateway/traffic.h"

#include "base/json.h"
#include "base/log.h"

namespace stoker {

void Traffic::record(const Exchange& exchange, const Visit& visit, bool in_access_log) {
  constexpr int kClientLeft = 499;  // nginx's
  constexpr size_t kLongestPath = 1024;
  int status = exchange.answered() ? exchange.status() : kClientLeft;
  if (visit.error_status != 0) status = visit.error_status;
  const Duration whole = Clock::now() - visit.arrived;
  const Duration first_byte = exchange.begun() ? exchange.begun_at() - visit.arrived : whole;

  Counts& counts = by_worker_[visit.worker];
  ++counts.by_status[status];
  if (exchange.begun()) counts.first_byte.add(first_byte);
  if (status != kSwitchingProtocols) counts.whole.add(whole);

  if (!in_access_log) return;
  // The query is left out, as it may hold secrets.
  access_log_.append(to_text({{"time", format_time(WallClock::now())},
                              {"client", visit.peer},
                              {"method", exchange.method()},
                              {"path", exchange.path().substr(0, kLongestPath)},
                              {"worker", visit.worker.empty() ? Json() : Json(visit.worker)},
                              {"status", status},
                              {"first_byte_ms", exchange.begun() ? Json(to_ms(first_byte)) : Json()},
                              {"ms", to_ms(whole)}}));
}

}  // namespace stoker
