#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "supervisor/process/account.h"

// Lets other programs reach a copy's moved listeners at their old addresses, as they would reach those of a fresh
// start.

namespace stoker {

struct MovedListener {
  int32_t type = 0;    // SOCK_STREAM or SOCK_SEQPACKET
  std::string from;    // the bytes of a sockaddr
  std::string to;      // likewise
  std::string folder;  // that a relative path in `from` starts at
  static auto fields(auto& m) { return std::tie(m.type, m.from, m.to, m.folder); }
};

// For the init. Listens at each old address as soon as it is free, and passes connections on, until the process ends.
void relay_to(std::vector<MovedListener> listeners, Credentials program);

// As the init ends. A program that removes its socket's file when it stops may be unable to start while there is one.
void remove_relayed_sockets();

}  // namespace stoker
