#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>

namespace stoker {

// As in Bash, /dev/tcp/ADDRESS/PORT stands for a TCP port.
inline constexpr std::string_view kTcpServices = "/dev/tcp";

// What a watched program has done with one path.
struct Access {
  enum How : uint8_t {
    kLook = 1,        // asked whether it exists, or for its size or times
    kRead = 2,        // opened it for reading, listed it or ran it
    kReadLink = 4,    // asked where it leads
    kImport = 8,      // listed it, but only to find Python's modules
    kWrite = 16,      // opened it for writing
    kReplace = 32,    // made, emptied, renamed or removed it
    kTemporary = 64,  // made it in the way that mkstemp() and mkdtemp() do
    kConnect = 128,   // connected to it, and it is another program's socket or port
  };

  std::string path;          // absolute, with its links unresolved
  uint8_t how = 0;           // all that was done
  uint8_t before = 0;        // what was done before it first changed the path
  uint8_t first_change = 0;  // what that call did

  // What the path led to when it was first used. If the program waited for it to appear, that is when it did.
  uint32_t mode = 0;  // 0 if nothing
  uint64_t inode = 0;
  uint64_t bytes = 0;
  int64_t modified_ns = 0;
  std::string names;  // of a folder when it was first listed, each followed by a slash

  bool changed_it() const { return (how & (kWrite | kReplace)) != 0; }
  static auto fields(auto& m) {
    return std::tie(m.path, m.how, m.before, m.first_change, m.mode, m.inode, m.bytes, m.modified_ns, m.names);
  }
};

}  // namespace stoker
