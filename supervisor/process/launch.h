#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace stoker {

inline constexpr int kFirstChannelFd = 3;

// Clients' key. No process that Stoker starts inherits it.
inline constexpr std::string_view kApiKeyVariable = "STOKER_API_KEY";

// This process's environment, without that variable.
std::map<std::string, std::string> inherited_environment();

// What to start, and in what surroundings. Standard input is /dev/null.
struct Launch {
  std::vector<std::string> argv;           // a program without a slash is looked for in the launched PATH
  std::map<std::string, std::string> env;  // set on top of this process's environment
  fs::path cwd;                            // empty for this process's
  int channels = 0;                        // Unix stream socket pairs, at kFirstChannelFd and up in the program
  bool isolated = false;                   // for snapshots: private pids, mounts and /dev/shm, and no io_uring
  bool private_network = false;            // with `isolated`: a network namespace that has only loopback
  std::string user;                        // as the config key; empty for this process's
  std::vector<fs::path> readable;          // with `user`: files that it needs, so that one it cannot read is bad input
  bool inherits_env = true;                // false for nothing but `env`
  bool watched = false;                    // for Sandbox::accesses()
  bool slabs = false;                      // stoker-slabs.so is preloaded
  bool copyable = false;                   // with `isolated`: it has what copies need, such as System V IPC of its own
};

// What a sandbox's processes are connected to. A restore puts new channels and a new pipe where these inodes were.
struct Wiring {
  std::vector<uint64_t> channel_inodes;
  uint64_t output_inode = 0;
  bool private_network = false;
};

// Empty if `isolated` and `private_network` will work, or else one line that says why not. A call takes about a
// millisecond until one has succeeded, and later ones nothing.
std::string why_no_namespaces();

}  // namespace stoker
