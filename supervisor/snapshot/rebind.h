#pragma once

#include <cstdint>
#include <vector>

#include "supervisor/process/redirection.h"
#include "supervisor/process/relay.h"
#include "supervisor/snapshot/manifest.h"

namespace stoker {

// Another process has a lock or an address that the snapshot needs. That says nothing against the snapshot.
class Occupied : public Error {
 public:
  explicit Occupied(const std::string& reason) : Error(reason) {}
};

struct Rebound {
  std::vector<UniqueFd> claims;  // keep other restores away from the chosen ports, names and locks until this one ends
  CallsToHold calls;
  std::vector<MovedListener> wanted_by_others;  // all but the worker's own port, and ports that the kernel chose
};

// Writes to `into` the image's table of open files, changed so that this copy can run beside others, and after the
// world has moved on:
//
// - The remembered port becomes `port`. Other listeners keep their port or name if it is free, and otherwise get a new
//   one, to which the program is redirected. Connections between the processes follow them, and
//   connections to the outside are closed. A spare always gets new ones for those in `wanted_by_others`.
// - Logs are appended to, whatever their length now, and are created if they have gone.
// - The temporary files, which have been restored into `shm`, get places to be mounted at.
//
// Throws Occupied if a lock is held, or if the address of a socket that cannot move is taken.
Rebound rebind_files(const Manifest& manifest, const fs::path& image, const fs::path& into, const UniqueFd& shm,
                     uint16_t port, bool is_spare);

// CRIU opens files again by name, as root. Throws an Error if a link has led it to one that `table` does not list, for
// processes of another user must not get that.
void check_reopened_files(const fs::path& table, const std::vector<pid_t>& pids);

}  // namespace stoker
