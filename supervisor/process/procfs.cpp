#include "supervisor/process/procfs.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <charconv>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"

namespace stoker {
namespace {

std::string_view after_fields(std::string_view line, int count) {
  for (int i = 0; i < count; ++i) {
    line.remove_prefix(std::min(line.find_first_not_of(' ', line.find(' ')), line.size()));
  }
  return line;
}

std::vector<std::string_view> words_of(std::string_view line) {
  std::vector<std::string_view> words = split(line, ' ');
  std::erase(words, "");
  return words;
}

// Of "0100007F:1F90".
uint16_t port_in(std::string_view address) {
  uint16_t port = 0;
  std::from_chars(address.begin() + address.find(':') + 1, address.end(), port, 16);
  return port;
}

void append_children(pid_t parent, std::vector<pid_t>& pids) {
  std::error_code gone;
  for (fs::directory_iterator thread(formatted("/proc/{}/task", parent), gone), end; thread != end;
       thread.increment(gone)) {
    const std::string listed = read_if_present(thread->path() / "children");
    for (const std::string_view word : split(listed, ' ')) {
      if (const auto child = to_number(word)) pids.push_back(static_cast<pid_t>(*child));
    }
  }
}

// Inside a container the cgroup's own folder may be mounted as the root.
fs::path find_kill_counter() {
  const std::string groups = read_if_present("/proc/self/cgroup");
  std::vector<std::string> files;
  for (const std::string_view line : split(groups, '\n')) {
    if (const size_t at = line.find(":memory:"); at != std::string_view::npos) {
      files.push_back(formatted("/sys/fs/cgroup/memory{}/memory.oom_control", line.substr(line.find('/', at))));
    }
  }
  files.push_back(formatted("/sys/fs/cgroup{}/memory.events", value_after(groups, "0::")));
  files.emplace_back("/sys/fs/cgroup/memory/memory.oom_control");
  files.emplace_back("/sys/fs/cgroup/memory.events");
  for (const std::string& file : files) {
    if (!value_after(read_if_present(file), "oom_kill ").empty()) return file;
  }
  return "/proc/vmstat";
}

}  // namespace

std::string read_if_present(const fs::path& path) {
  try {
    return read_file(path);
  } catch (const Error&) {
    return {};
  }
}

std::string read_proc(pid_t pid, std::string_view file) { return read_if_present(formatted("/proc/{}/{}", pid, file)); }

fs::path path_of(const UniqueFd& fd) { return formatted("/proc/self/fd/{}", fd.get()); }

std::string_view value_after(std::string_view text, std::string_view key) {
  for (const std::string_view line : split(text, '\n')) {
    if (line.starts_with(key)) return trim(line.substr(key.size()));
  }
  return {};
}

std::optional<int64_t> to_number(std::string_view text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::vector<pid_t> children(pid_t parent) {
  std::vector<pid_t> pids;
  append_children(parent, pids);
  return pids;
}

std::vector<pid_t> descendants(pid_t ancestor) {
  std::vector<pid_t> pids = children(ancestor);
  for (size_t next = 0; next < pids.size(); ++next) append_children(pids[next], pids);
  return pids;
}

std::vector<pid_t> threads_named(pid_t pid, std::string_view name) {
  std::vector<pid_t> threads;
  std::error_code gone;
  for (fs::directory_iterator task(formatted("/proc/{}/task", pid), gone), end; task != end; task.increment(gone)) {
    if (trim(read_if_present(task->path() / "comm")) == name) threads.push_back(std::stoi(task->path().filename()));
  }
  return threads;
}

bool is_alive(pid_t pid) {
  const std::string status = read_proc(pid, "status");
  const std::string_view state = value_after(status, "State:");
  return !state.empty() && state.front() != 'Z' && state.front() != 'X';
}

std::map<int, std::string> open_files(pid_t pid) {
  std::map<int, std::string> files;
  std::error_code ended;
  for (fs::directory_iterator fd(formatted("/proc/{}/fd", pid), ended), end; fd != end; fd.increment(ended)) {
    files[std::stoi(fd->path().filename())] = fs::read_symlink(*fd, ended);
  }
  return files;
}

std::map<std::string, std::string> named_sockets(pid_t pid) {
  constexpr int kFieldsBeforeInode = 6;
  std::map<std::string, std::string> names;
  const std::string table = read_proc(pid, "net/unix");
  for (const std::string_view line : split(table, '\n')) {
    const std::string_view rest = after_fields(line, kFieldsBeforeInode);
    if (const size_t space = rest.find(' '); space != std::string_view::npos) {
      names[formatted("socket:[{}]", rest.substr(0, space))] = rest.substr(space + 1);
    }
  }
  return names;
}

std::set<std::string> bound_socket_names(pid_t pid) {
  const std::map<std::string, std::string> all = named_sockets(pid);
  std::set<std::string> names;
  for (const auto& [fd, link] : open_files(pid)) {
    if (const auto named = all.find(link); named != all.end()) names.insert(named->second);
  }
  return names;
}

// The kernel's tables for TCP and UDP have the same columns.
static std::vector<TcpSocket> sockets_in(const std::string& list, const std::vector<pid_t>& pids) {
  constexpr size_t kAddress = 1, kPeer = 2, kState = 3, kInode = 9;
  std::set<std::string> open;
  for (const pid_t pid : pids) {
    for (const auto& [fd, link] : open_files(pid)) open.insert(link);
  }
  std::vector<TcpSocket> sockets;
  const std::string table = pids.empty() ? "" : read_proc(pids[0], list) + read_proc(pids[0], list + '6');
  for (const std::string_view line : split(table, '\n')) {
    const std::vector<std::string_view> words = words_of(line);
    if (words.size() <= kInode || !open.contains(formatted("socket:[{}]", words[kInode]))) continue;
    sockets.push_back({port_in(words[kAddress]), port_in(words[kPeer]), words[kState] == "0A", words[kState] == "01"});
  }
  return sockets;
}

std::vector<TcpSocket> tcp_sockets(const std::vector<pid_t>& pids) { return sockets_in("net/tcp", pids); }

std::vector<uint16_t> udp_ports(const std::vector<pid_t>& pids) {
  std::vector<uint16_t> ports;
  for (const TcpSocket& socket : sockets_in("net/udp", pids)) ports.push_back(socket.port);
  return ports;
}

bool is_ephemeral_port(uint16_t port) {
  const std::string range = read_if_present("/proc/sys/net/ipv4/ip_local_port_range");
  return port >= to_number(split(range, '\t').front()).value_or(32768);
}

// A line is like "lock:\t1: POSIX  ADVISORY  WRITE 359 00:13:11691 0 EOF".
std::vector<FileLock> file_locks(const std::vector<pid_t>& pids) {
  constexpr size_t kKind = 1, kAccess = 3, kStart = 6, kEnd = 7;
  std::vector<FileLock> locks;
  for (const pid_t pid : pids) {
    for (const auto& [fd, path] : open_files(pid)) {
      const std::string about = path.starts_with('/') ? read_proc(pid, formatted("fdinfo/{}", fd)) : "";
      for (const std::string_view line : split(about, '\n')) {
        const std::vector<std::string_view> words = words_of(line);
        if (!line.starts_with("lock:") || words.size() <= kEnd) continue;
        const int64_t start = to_number(words[kStart]).value_or(0);
        const std::optional<int64_t> last = to_number(words[kEnd]);
        locks.push_back(
            {path, words[kKind] == "FLOCK", words[kAccess] == "WRITE", start, last ? *last - start + 1 : 0});
      }
    }
  }
  return locks;
}

std::vector<ProcessMapping> mappings_of(pid_t pid) {
  constexpr int kFieldsBeforeName = 5;
  std::vector<ProcessMapping> mappings;
  const std::string table = read_proc(pid, "maps");
  for (const std::string_view line : split(table, '\n')) {
    const std::string_view access = after_fields(line, 1);
    if (access.size() < 4) continue;
    ProcessMapping& mapping = mappings.emplace_back();
    std::from_chars(std::from_chars(line.begin(), line.end(), mapping.start, 16).ptr + 1, line.end(), mapping.end, 16);
    mapping.writes_through = access[1] == 'w' && access[3] == 's';
    mapping.name = after_fields(line, kFieldsBeforeName);
  }
  return mappings;
}

uint64_t anonymous_bytes(const std::vector<pid_t>& pids) {
  uint64_t bytes = 0;
  for (const pid_t pid : pids) {
    const std::string status = read_proc(pid, "status");
    bytes += to_number(split(value_after(status, "RssAnon:"), ' ').front()).value_or(0) * kKiB;
  }
  return bytes;
}

UniqueFd open_pidfd(pid_t pid) {
  UniqueFd pidfd(static_cast<int>(::syscall(SYS_pidfd_open, pid, 0)));
  if (!pidfd) fail_errno("cannot watch process {}", pid);
  return pidfd;
}

pid_t inner_pid(pid_t pid) {
  const std::string status = read_proc(pid, "status");
  const std::string_view outermost_first = value_after(status, "NSpid:");
  return static_cast<pid_t>(to_number(outermost_first.substr(outermost_first.rfind('\t') + 1)).value_or(0));
}

pid_t with_inner_pid(const std::vector<pid_t>& pids, pid_t inner) {
  for (const pid_t pid : pids) {
    if (inner_pid(pid) == inner) return pid;
  }
  fail("the process that had pid {} in its sandbox has ended", inner);
}

int64_t out_of_memory_kills() {
  static const fs::path counter = find_kill_counter();
  return to_number(value_after(read_if_present(counter), "oom_kill ")).value_or(0);
}

}  // namespace stoker
