#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "base/fd.h"
#include "supervisor/process/access.h"
#include "supervisor/process/account.h"
#include "supervisor/process/relay.h"

// What a Sandbox and its stoker-init say to each other. The init takes the socket's closing for a Kill. An init
// may be older than its supervisor, so messages and their fields are only ever added at the end.

namespace stoker::init {

inline constexpr int kControlFd = 3;
inline constexpr const char* kPrivateNetworkFlag = "--private-network";

struct Spawn {
  bool is_tool = false;
  std::vector<std::string> argv;
  std::vector<std::string> env;  // NAME=VALUE
  std::string cwd;
  std::vector<UniqueFd> fds;  // the program's descriptors 0, 1, 2 and up; an empty one is /dev/null
  std::string user;           // for messages; empty to stay the init's user
  Credentials credentials;    // a tool keeps the init's capabilities
  std::vector<std::string> readable;
  static auto fields(auto& m) {
    return std::tie(m.is_tool, m.argv, m.env, m.cwd, m.fds, m.user, m.credentials, m.readable);
  }
};

struct Adopt {
  int32_t pid = 0;
  static auto fields(auto& m) { return std::tie(m.pid); }
};

// Kill and reap every process, say how the main one and the tool ended, and exit.
struct Kill {};

// Comes before the main process's Spawn. It is a message of its own because a supervisor may be older than its init.
struct Options {
  bool inherits_env = true;
  bool watched = false;
  bool copyable = false;
  std::string preload;  // the library's file, or empty
  std::string slabs;    // likewise
  static auto fields(auto& m) { return std::tie(m.inherits_env, m.watched, m.copyable, m.preload, m.slabs); }
};

// Answered by Accesses.
struct ListAccesses {};
struct StopWatching {};

// Shows `source` in the place of `target`.
struct Mount {
  std::string source;
  std::string target;
  bool optional = false;  // the target is a file, which is made if it is missing, and a failure does not matter
  static auto fields(auto& m) { return std::tie(m.source, m.target, m.optional); }
};

// For redirect_calls().
struct Redirect {
  UniqueFd calls;
  static auto fields(auto& m) { return std::tie(m.calls); }
};

// The init keeps these until a Relay.
struct Moved {
  std::vector<MovedListener> listeners;
  static auto fields(auto& m) { return std::tie(m.listeners); }
};

struct Relay {};

struct Ready {
  UniqueFd shared_memory;
  static auto fields(auto& m) { return std::tie(m.shared_memory); }
};

// There is a main process. It is not reaped before the Kill, so its pid stays its own.
struct Started {
  UniqueFd pidfd;
  static auto fields(auto& m) { return std::tie(m.pidfd); }
};

struct Ended {
  bool is_tool = false;
  int32_t code = 0;
  int32_t signal = 0;
  static auto fields(auto& m) { return std::tie(m.is_tool, m.code, m.signal); }
};

struct Failed {
  bool bad_input = false;
  std::string message;
  static auto fields(auto& m) { return std::tie(m.bad_input, m.message); }
};

struct Accesses {
  std::vector<Access> all;
  std::string why_none;
  static auto fields(auto& m) { return std::tie(m.all, m.why_none); }
};

using Request = std::variant<Spawn, Adopt, Kill, Options, ListAccesses, StopWatching, Mount, Redirect, Moved, Relay>;
using Report = std::variant<Ready, Started, Ended, Failed, Accesses>;

}  // namespace stoker::init
