#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/json_fwd.h"
#include "base/phases.h"
#include "config/config.h"

namespace stoker {

// One attempt to bring up an instance: why, how it may be done, and what happened.
struct Attempt {
  enum class Cause : uint8_t { kStart, kDeath, kRestart, kScale, kUpkeep, kWake, kMigrate };

  explicit Attempt(Cause why = Cause::kUpkeep, pid_t predecessor = 0, Instant began = Clock::now())
      : cause(why), replaces(predecessor), phases(began) {}

  Cause cause;
  pid_t replaces;
  bool snapshot_first = false;  // a cold start writes the missing snapshot, and gives its first copy
  std::string only_snapshot;    // the id of one to restore, in place of all other routes
  Phases phases;
  Route route = Route::kCold;              // the one that worked
  std::string snapshot;                    // the id of the one it came from, if any
  std::optional<uint64_t> repaired_bytes;  // of its slabs, if it has any
  std::vector<std::pair<Route, std::string>> skipped;
};

// {"ms", "phases": {NAME: ms}}
Json to_json(const Phases& phases);
// {"route", "ms", "phases": {NAME: ms}, "skipped": {ROUTE: why}, "snapshot", "cause", "replaces"}
Json to_json(const Attempt& attempt);

}  // namespace stoker
