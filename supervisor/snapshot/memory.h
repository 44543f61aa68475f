#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string_view>
#include <vector>

#include "supervisor/snapshot/manifest.h"

// CRIU stores zero pages, and reads memory back on one thread. So most memory is taken out of its files after a dump:
// zero pages are dropped, and the rest is put back by several threads while CRIU holds the restored processes. Dense
// memory comes back in huge pages, which are quicker to fill, to pin for a GPU, and to free when the process dies.

namespace stoker {

inline constexpr std::string_view kMemoryPart = "memory.bin";
inline constexpr std::string_view kExtentsPart = "memory.map";
// Runs of shared memory that are to be huge pages. Format 1 lacks it.
inline constexpr std::string_view kHugePart = "memory.huge";

// The extents part is an array of these, and the memory part is their contents, one after another.
struct PageRun {
  uint64_t pid = 0;  // inside the sandbox
  uint64_t address = 0;
  uint64_t bytes = 0;
};

inline constexpr uint64_t kHugePageBytes = uint64_t{2} << 20;

// Rewrites a fresh dump, and adds the three parts.
void extract_memory(const fs::path& image);

// Verifies the memory part while it writes it to those of `pids` that it came from, and throws CorruptImage if it was
// wrong. The other parts must have been verified.
void fill_memory(const fs::path& image, const Part& memory, const std::vector<pid_t>& pids);

}  // namespace stoker
