#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

// Questions for /proc. A process may end at any moment, so what cannot be read counts as empty.

namespace stoker {

std::string read_if_present(const fs::path& path);
std::string read_proc(pid_t pid, std::string_view file);

// A path that leads to an open file or folder, for as long as it is open.
fs::path path_of(const UniqueFd& fd);

// The rest of the first line that starts with `key`, trimmed.
std::string_view value_after(std::string_view text, std::string_view key);
std::optional<int64_t> to_number(std::string_view text);

std::vector<pid_t> children(pid_t parent);
// Parents come before their children. Zombies are included.
std::vector<pid_t> descendants(pid_t ancestor);
// Oldest first.
std::vector<pid_t> threads_named(pid_t pid, std::string_view name);
bool is_alive(pid_t pid);

// Where its descriptors lead.
std::map<int, std::string> open_files(pid_t pid);

// The named Unix sockets of its network namespace, keyed as open_files() shows them. An abstract name starts with @.
std::map<std::string, std::string> named_sockets(pid_t pid);
// The names of those that it has open.
std::set<std::string> bound_socket_names(pid_t pid);

struct TcpSocket {
  uint16_t port = 0;
  uint16_t peer_port = 0;
  bool listens = false;
  bool connected = false;
};
// Those that the processes have open. They share a network namespace.
std::vector<TcpSocket> tcp_sockets(const std::vector<pid_t>& pids);
std::vector<uint16_t> udp_ports(const std::vector<pid_t>& pids);
// Whether the kernel hands this port out to programs that ask for any.
bool is_ephemeral_port(uint16_t port);

struct FileLock {
  std::string path;
  bool whole_file = false;  // flock(), as opposed to a range of fcntl()
  bool exclusive = false;
  int64_t start = 0;
  int64_t bytes = 0;  // 0 for all that follow
};
std::vector<FileLock> file_locks(const std::vector<pid_t>& pids);

struct ProcessMapping {
  uint64_t start = 0;
  uint64_t end = 0;
  bool writes_through = false;  // shared and writable
  std::string name;             // a path, a word in brackets, or nothing
};
std::vector<ProcessMapping> mappings_of(pid_t pid);

// Their resident memory that belongs to no file.
uint64_t anonymous_bytes(const std::vector<pid_t>& pids);

// Throws an Error if the process has been reaped.
UniqueFd open_pidfd(pid_t pid);

// The pid that a process knows itself by, or 0.
pid_t inner_pid(pid_t pid);
// The one of `pids` that knows itself as `inner`. Throws an Error if there is none.
pid_t with_inner_pid(const std::vector<pid_t>& pids, pid_t inner);

// How many processes the kernel has killed for lack of memory, in this process's cgroup or else on the host.
int64_t out_of_memory_kills();

}  // namespace stoker
