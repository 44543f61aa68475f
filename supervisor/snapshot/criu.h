#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/clock.h"
#include "base/file.h"
#include "supervisor/async/task.h"
#include "supervisor/process/exit_status.h"

namespace stoker {

// Empty if snapshots can be taken and restored here, or else one line that says why not and what to do. It runs CRIU's
// own check, for some tens of milliseconds, until that has succeeded once; after that it answers at once. Throws an
// Error if the check gave no verdict, because it was killed or ran out of time; the next call may do better.
Task<std::string> why_no_snapshots();

// CRIU probes the kernel at each start, for tens of milliseconds, unless it finds the results in this file. It keeps
// the file only on a tmpfs, which a reboot empties, and a container's /run is none.
inline const fs::path kCriuCache = "/run/criu.kdat";

struct Criu {
  fs::path program;
  std::string version;
  std::string cache;  // the contents of kCriuCache, if CRIU cannot keep that file itself

  // What a dump and a restore have in common.
  std::vector<std::string> command(const std::string& action, const fs::path& image) const;

  // The cause of a failure in one line, from what CRIU wrote to standard error.
  std::string explain(const ExitStatus& status, std::string_view log) const;
};

// Throws why_no_snapshots() as an Error.
Task<Criu> find_criu();

// How long CRIU may take over so much memory, on a slow disk, before it counts as hung.
Duration criu_time_limit(uint64_t bytes);

}  // namespace stoker
