#pragma once

#include <string>
#include <vector>

#include "supervisor/process/access.h"
#include "supervisor/process/held_calls.h"

// For the init: the other programs that a watched one has connected to, and so may have read from.

namespace stoker {

// What a held connect() leads to: /dev/tcp/ADDRESS/PORT, or a Unix socket's path as the program gave it. Empty for a
// datagram, and for an abstract name.
std::string service_of(const seccomp_notif& call);

// Removes the connections to this process's descendants, and to addresses of this host where nobody listens.
void keep_only_outside_services(std::vector<Access>& accesses);

}  // namespace stoker
