#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "supervisor/http/exchange.h"
#include "supervisor/records/log_file.h"
#include "supervisor/runtimes/builtin/latency.h"

namespace stoker {

// What became of the requests: counts for the metrics, and the access log.
class Traffic {
 public:
  struct Counts {
    std::map<int, uint64_t> by_status;
    Histogram first_byte;
    Histogram whole;
  };

  // A request on its way through the front door.
  struct Visit {
    Instant arrived = Clock::now();
    std::string peer;      // only for the access log
    std::string worker;    // empty if it reached none
    int error_status = 0;  // of the error that ended it, perhaps after a 200 had been sent
  };

  explicit Traffic(fs::path access_log) : access_log_(std::move(access_log)) {}

  // Call it when the request has ended, in whatever way.
  void record(const Exchange& exchange, const Visit& visit, bool in_access_log);

  const std::map<std::string, Counts>& by_worker() const { return by_worker_; }

 private:
  std::map<std::string, Counts> by_worker_;
  LogFile access_log_;
};

}  // namespace stoker
