#pragma once

#include <cstdint>

// stoker-probe [GPU] is the process that `stoker doctor` tries the routes on. It fills some memory with random bytes,
// on that GPU if an index is given, and answers each frame on its first channel with one of these.

namespace stoker::probe {

inline constexpr uint16_t kDigest = 0;   // of what the memory holds now
inline constexpr uint16_t kFailure = 1;  // the payload says why

}  // namespace stoker::probe
