#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "supervisor/snapshot/stamps.h"

// What a snapshot depends on outside itself: files, and the host. All of it blocks.

namespace stoker {

// Stamps `named` and all that is under it, and the files that the processes map. Throws an Error if one has changed
// since they were `started`, for then they hold what is no longer on disk. With `quick`, large files may be left
// without their checksums.
std::vector<FileStamp> stamp_dependencies(const std::vector<fs::path>& named, const std::vector<pid_t>& pids,
                                          WallClock::time_point started, bool quick = false);

// Fills in the checksums that are missing, at a low priority, but not for a file that has been touched since its stamp.
std::vector<FileStamp> with_checksums(std::vector<FileStamp> stamps);

const HostFacts& this_host();

}  // namespace stoker
