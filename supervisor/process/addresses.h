#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/fd.h"
#include "supervisor/process/procfs.h"

namespace stoker {

// Reserves the ports, Unix socket names and file locks that CRIU is about to take. CRIU
// itself would silently take a port or a path from a living process. The reservations hold against other supervisors
// too, and last as long as the descriptors.
class AddressClaims {
 public:
  // False if it is in use or claimed.
  bool claim_port(uint16_t port);
  bool claim_udp_port(uint16_t port);
  bool claim_name(const std::string& name);  // as in sun_path: an abstract one starts with a zero byte
  uint16_t claim_any_port();
  bool claim_lock(const FileLock& lock);  // for which CRIU would wait

  std::vector<UniqueFd> release() { return std::move(held_); }

 private:
  bool claim(const std::string& what);
  uint16_t hold_port(uint16_t port);

  std::vector<UniqueFd> held_;
  std::set<std::string> claimed_locks_;
};

// `address` has 4 bytes or 16, in network order.
bool is_address_of_this_host(std::string_view address);

}  // namespace stoker
