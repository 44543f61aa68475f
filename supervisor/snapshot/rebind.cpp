#include "supervisor/snapshot/rebind.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "ipc/preload_protocol.h"
#include "supervisor/process/addresses.h"
#include "supervisor/snapshot/criu_image.h"
#include "supervisor/snapshot/shared_files.h"
#include "supervisor/snapshot/stamps.h"

namespace stoker {
namespace {

using namespace std::string_view_literals;

// Field numbers of CRIU's messages.
constexpr int kFileId = 2, kRegularFile = 3, kInetSocket = 4, kUnixSocket = 16;
constexpr int kOpenFlags = 2, kPosition = 3, kPath = 6, kSize = 8, kMode = 10;
constexpr int kProtocol = 5, kTcpState = 6, kOwnPort = 7, kPeerPort = 8, kOwnAddress = 11, kShutdown = 19;
constexpr int kUnixType = 3, kUnixState = 4, kUnixFlags = 6, kName = 11, kNameFolder = 14, kNameDeleted = 15;
constexpr int kRemappedId = 1;

// Calls `change` on each file of one kind, with the file's id.
void change_each(CriuImage& table, int kind, auto change) {
  for (Message& file : table.entries) {
    if (!file.has(kind)) continue;
    Message body = file.message(kind);
    change(body, file.number(kFileId));
    file.set_bytes(kind, body.encode());
  }
}

// Files that had lost their name, which CRIU makes again.
std::set<uint64_t> nameless_files(const fs::path& image) {
  const fs::path list = image / "remap-fpath.img";
  std::set<uint64_t> ids;
  if (!fs::exists(list)) return ids;
  for (const Message& entry : CriuImage::read(list).entries) ids.insert(entry.number(kRemappedId));
  return ids;
}

bool is_log(const Message& file) {
  const uint64_t flags = file.number(kOpenFlags);
  const std::string_view path = file.bytes(kPath);
  const bool only_written = (flags & O_ACCMODE) == O_WRONLY ||
                            ((flags & O_ACCMODE) == O_RDWR && is_log_name(fs::path(path).filename().native()));
  const bool written_at_end = only_written && file.number(kPosition) == file.number(kSize);
  const bool on_disk = !path.starts_with("/dev/") && !path.starts_with("/proc/") && !path.starts_with("/sys/");
  return S_ISREG(file.number(kMode)) && on_disk && ((flags & O_APPEND) != 0 || written_at_end);
}

// What is made for a worker is made with its own rights.
void as_worker(const Manifest& manifest, const std::function<void()>& work) {
  if (!manifest.info.identity.contains(kUserName)) return work();
  with_file_rights_of(manifest.credentials, work);
}

// SQLite removes a database's -wal and -shm files when its last user closes it. Given blank ones, a connection rebuilds
// its index and reads the database afresh, as a new connection would.
void recreate_sqlite_file(const Manifest& manifest, const Message& file) {
  const std::string path(file.bytes(kPath));
  const bool is_index = path.ends_with("-shm");
  if ((!is_index && !path.ends_with("-wal")) || fs::exists(path) || !fs::exists(path.substr(0, path.rfind('-'))))
    return;
  as_worker(manifest, [&] {
    const UniqueFd blank = open_file(path, O_RDWR | O_CREAT, file.number(kMode) & ACCESSPERMS);
    if (is_index && ::posix_fallocate(blank.get(), 0, static_cast<off_t>(file.number(kSize))) != 0)
      fail("cannot write {}", path);
  });
}

// A file that is open for writing has either been compared as an input, or is a cache that others write to as well.
void reopen_written_files(const Manifest& manifest, CriuImage& table, const std::set<uint64_t>& nameless) {
  change_each(table, kRegularFile, [&](Message& file, uint64_t id) {
    const fs::path path = file.bytes(kPath);
    if (nameless.contains(id) || is_private(manifest, path.native())) return;
    recreate_sqlite_file(manifest, file);
    const bool was_log = is_log(file);
    if ((file.number(kOpenFlags) & O_ACCMODE) != O_RDONLY) file.erase(kSize);
    if (!was_log) return;
    if (!fs::exists(path)) {
      as_worker(manifest, [&] {
        fs::create_directories(path.parent_path());
        open_file(path, O_WRONLY | O_CREAT, file.number(kMode) & ACCESSPERMS);
      });
    }
    file.set_number(kOpenFlags, file.number(kOpenFlags) | O_APPEND);
  });
}

// Every copy mounts its own temporary file or folder over the same empty one, which stays.
void make_mount_points(const Manifest& manifest, const UniqueFd& shm) {
  for (size_t i = 0; i < manifest.temporary.size(); ++i) {
    const fs::path path = manifest.temporary[i];
    const bool is_folder = fs::is_directory(path_of(shm) / place_of_temporary(i).filename());
    as_worker(manifest, [&] {
      fs::create_directories(path.parent_path());
      const int result = is_folder ? ::mkdir(path.c_str(), 0700) : ::mknod(path.c_str(), S_IFREG | 0600, 0);
      if (result != 0 && errno != EEXIST) fail_errno("cannot create {}", path.string());
    });
  }
}

// Tells the preloaded library and the init which listeners have moved. See ipc/preload_protocol.h.
class Redirections {
 public:
  explicit Redirections(const UniqueFd& shm) : shm_(path_of(shm)) {}

  void add_port(uint64_t from, uint16_t to) { links_[formatted("port-{}", from)] = std::to_string(to); }

  void add_name(const std::string& from, std::string to) {
    std::string link = "name-";
    for (const unsigned char byte : from.front() == '\0' ? from : from.substr(0, from.find('\0')))
      link += formatted("{:02x}", byte);
    paths_moved_ = paths_moved_ || to.front() != '\0';
    if (to.front() == '\0') to.front() = '@';
    links_[link] = to.substr(0, to.find('\0'));
  }

  // A snapshot of Stoker 0.1.0 lacks the folders.
  void publish() const {
    for (const char* folder : {kOwnFolder, kMovedFolder}) {
      if (fs::create_directory(inside(folder))) fs::permissions(inside(folder), fs::perms{0755});
    }
    for (const auto& [link, target] : links_) fs::create_symlink(target, inside(kMovedFolder) / link);
  }

  // Several sockets may listen at one address.
  void add_for_others(MovedListener listener) {
    if (std::ranges::count(for_others_, listener.from, &MovedListener::from) == 0)
      for_others_.push_back(std::move(listener));
  }

  Rebound result() const { return {{}, {.connect = !links_.empty(), .unlink = paths_moved_}, for_others_}; }

 private:
  fs::path inside(const fs::path& path) const { return shm_ / path.lexically_relative("/dev/shm"); }

  fs::path shm_;
  std::map<std::string, std::string> links_;
  bool paths_moved_ = false;
  std::vector<MovedListener> for_others_;
};

// As inet_ntop() writes it. CRIU would bind a socket to an address that this host lacks, where nothing could reach it.
std::string checked_address_of(const Message& socket) {
  std::vector<uint32_t> words;
  for (const uint64_t word : socket.numbers(kOwnAddress)) words.push_back(static_cast<uint32_t>(word));
  if (words.size() != 1 && words.size() != 4) return {};
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(words.size() == 1 ? AF_INET : AF_INET6, words.data(), text.data(), text.size());
  if (!is_address_of_this_host({reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint32_t)})) {
    fail("it has a socket at {}, which is no address of this host", text.data());
  }
  return text.data();
}

// These two give the bytes of a sockaddr.
std::string inet_address(const std::string& host, uint16_t port) {
  sockaddr_in ipv4{.sin_family = AF_INET, .sin_port = htons(port)};
  if (::inet_pton(AF_INET, host.c_str(), &ipv4.sin_addr) == 1) return {reinterpret_cast<char*>(&ipv4), sizeof ipv4};
  sockaddr_in6 ipv6{.sin6_family = AF_INET6, .sin6_port = htons(port)};
  ::inet_pton(AF_INET6, host.c_str(), &ipv6.sin6_addr);
  return {reinterpret_cast<char*>(&ipv6), sizeof ipv6};
}

std::string unix_address(const std::string& name) {
  const sa_family_t family = AF_UNIX;
  return std::string(reinterpret_cast<const char*>(&family), sizeof family) + name;
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("::ffff:127.") || address == "::1";
}

// The program finds such a socket hung up, as if its peer had left.
void disconnect(Message& socket) {
  socket.set_number(kTcpState, TCP_CLOSE);
  socket.set_number(kOwnPort, 0);
  socket.set_number(kPeerPort, 0);
  socket.erase(kShutdown);
}

// `moves` comes with the ports that are already settled. A connection's own port always moves, because the same pair of
// ports may be in use by another copy, or be lingering after a dead one. A fixed port that other hosts can reach never
// moves, because a relay would hide from the program who is calling.
void move_ports(CriuImage& table, std::map<uint64_t, uint16_t> moves, AddressClaims& claims, Redirections& redirections,
                bool is_spare) {
  const std::map<uint64_t, uint16_t> settled = moves;
  std::set<std::pair<uint64_t, uint64_t>> ends;
  for (const Message& file : table.entries) {
    const Message socket = file.message(kInetSocket);
    if (socket.number(kProtocol) != IPPROTO_TCP) continue;
    const uint64_t own = socket.number(kOwnPort);
    ends.emplace(own, socket.number(kPeerPort));
    const bool may_yield = is_spare && socket.number(kTcpState) == TCP_LISTEN && !moves.contains(own);
    if (may_yield && !is_ephemeral_port(own) && is_loopback(checked_address_of(socket)))
      moves[own] = claims.claim_any_port();
  }
  const auto moved = [&](uint64_t port) {
    if (!moves.contains(port)) {
      moves[port] = ends.contains({port, 0}) && claims.claim_port(port) ? port : claims.claim_any_port();
    }
    return moves[port];
  };
  moves[0] = 0;
  change_each(table, kInetSocket, [&](Message& socket, uint64_t /*id*/) {
    if (socket.number(kProtocol) != IPPROTO_TCP) return;
    const uint64_t own = socket.number(kOwnPort);
    const uint64_t peer = socket.number(kPeerPort);
    if (peer != 0 && !ends.contains({peer, own})) return disconnect(socket);
    const std::string address = checked_address_of(socket);
    if (socket.number(kTcpState) == TCP_LISTEN && moved(own) != own) {
      if (!settled.contains(own) && !is_ephemeral_port(own)) {
        if (!is_loopback(address)) throw Occupied(formatted("its port {} is in use", own));
        redirections.add_for_others({SOCK_STREAM, inet_address(address, own), inet_address(address, moved(own))});
      }
      redirections.add_port(own, moved(own));
    }
    socket.set_number(kOwnPort, moved(own));
    socket.set_number(kPeerPort, moved(peer));
  });
}

// A datagram cannot be redirected. A socket that only sends, as to a metrics agent, needs no particular port.
void move_udp_ports(CriuImage& table, AddressClaims& claims) {
  std::set<uint64_t> sent_to;
  for (const Message& file : table.entries) {
    const Message socket = file.message(kInetSocket);
    if (socket.number(kProtocol) == IPPROTO_UDP) sent_to.insert(socket.number(kPeerPort));
  }
  std::map<uint64_t, bool> is_free;
  change_each(table, kInetSocket, [&](Message& socket, uint64_t /*id*/) {
    const uint64_t own = socket.number(kOwnPort);
    if (socket.number(kProtocol) != IPPROTO_UDP || own == 0) return;
    const std::string address = checked_address_of(socket);
    if (!is_free.contains(own)) is_free[own] = claims.claim_udp_port(own);
    if (is_free[own]) return;
    const bool only_sends = socket.number(kPeerPort) != 0 || address == "0.0.0.0" || address == "::";
    if (!only_sends || sent_to.contains(own) || !is_ephemeral_port(own))
      throw Occupied(formatted("its UDP port {} is in use", own));
    socket.set_number(kOwnPort, 0);
  });
}

// The driver's name never stays: it is made of numbers that a new process may come to have, whose cuInit would fail.
bool is_drivers(const std::string& name) { return name.starts_with("\0cuda-uvmfd-"sv); }

// Only the copy's own ranks send datagrams there, and they do it through the preloaded library.
bool is_nccls(const std::string& name) { return name.starts_with("\0tmp/nccl-socket-"sv); }

bool can_keep(const Manifest& manifest, const std::string& name, AddressClaims& claims, bool yields) {
  if (is_private(manifest, name.c_str())) return true;
  if (yields || is_drivers(name) || !claims.claim_name(name)) return false;
  if (name.front() != '/') return true;
  const fs::path folder = fs::path(name.c_str()).parent_path();
  if (!fs::exists(folder)) as_worker(manifest, [&folder] { fs::create_directories(folder); });
  return true;
}

// A path moves into the sandbox's own /dev/shm, so that nothing is left behind.
std::string fresh_name(bool abstract) {
  const std::string unique = formatted("stoker-socket-{:016x}", random_u64());
  return abstract ? '\0' + unique : "/dev/shm/." + unique + '\0';
}

void move_names(const Manifest& manifest, CriuImage& table, AddressClaims& claims, Redirections& redirections,
                bool is_spare) {
  std::map<std::string, std::string> moves;
  change_each(table, kUnixSocket, [&](Message& socket, uint64_t /*id*/) {
    const std::string name(socket.bytes(kName));
    const bool is_outsiders = socket.number(kUnixFlags) != 0;
    if (name.empty() || is_outsiders || socket.number(kNameDeleted) != 0) return;
    const bool yields = is_spare && socket.number(kUnixType) != SOCK_DGRAM;
    if (!moves.contains(name))
      moves[name] = can_keep(manifest, name, claims, yields) ? name : fresh_name(name.front() == '\0');
    if (moves[name] == name) return;
    if (is_nccls(name)) {
      redirections.add_name(name, moves[name]);
    } else if (socket.number(kUnixType) == SOCK_DGRAM && socket.number(kUnixState) != TCP_ESTABLISHED &&
               !is_drivers(name)) {
      throw Occupied(
          formatted("its datagram socket {} is in use", name.front() == '\0' ? '@' + name.substr(1) : name.c_str()));
    }
    if (socket.number(kUnixState) == TCP_LISTEN && !is_drivers(name)) {
      redirections.add_name(name, moves[name]);
      redirections.add_for_others({static_cast<int32_t>(socket.number(kUnixType)), unix_address(name),
                                   unix_address(moves[name]), fs::path("/") / socket.bytes(kNameFolder)});
    }
    socket.set_bytes(kName, moves[name]);
    socket.erase(kNameFolder);
  });
}

}  // namespace

Rebound rebind_files(const Manifest& manifest, const fs::path& image, const fs::path& into, const UniqueFd& shm,
                     uint16_t port, bool is_spare) {
  CriuImage table = CriuImage::read(image / into.filename());
  reopen_written_files(manifest, table, nameless_files(image));
  make_mount_points(manifest, shm);

  AddressClaims claims;
  for (const FileLock& lock : manifest.locks) {
    if (!claims.claim_lock(lock)) throw Occupied(formatted("another process holds its lock on {}", lock.path));
  }
  Redirections redirections(shm);
  if (!manifest.wiring.private_network) {
    std::map<uint64_t, uint16_t> settled;
    if (manifest.info.port != 0) {
      if (port == 0) port = manifest.info.port;
      if (!claims.claim_port(port)) fail("port {} is in use", port);
      settled[manifest.info.port] = port;
    }
    move_ports(table, std::move(settled), claims, redirections, is_spare);
    move_udp_ports(table, claims);
    move_names(manifest, table, claims, redirections, is_spare);
    redirections.publish();
  }
  table.write(into);
  Rebound rebound = redirections.result();
  rebound.claims = claims.release();
  rebound.calls.rename = !manifest.temporary.empty();
  return rebound;
}

void check_reopened_files(const fs::path& table, const std::vector<pid_t>& pids) {
  std::set<std::string> listed{"/proc"};  // which CRIU closes last
  for (const Message& file : CriuImage::read(table).entries) {
    if (file.has(kRegularFile)) listed.emplace(file.message(kRegularFile).bytes(kPath));
  }
  for (const pid_t pid : pids) {
    const fs::path process = formatted("/proc/{}", pid);
    std::vector<fs::path> links{process / "cwd"};
    for (const char* folder : {"fd", "map_files"}) {
      for (const fs::directory_entry& link : fs::directory_iterator(process / folder)) links.push_back(link);
    }
    for (const fs::path& link : links) {
      const std::string path = fs::read_symlink(link);
      if (!path.starts_with('/') || listed.contains(path) || path.ends_with(" (deleted)")) continue;
      fail("a file that it had open has become a link to {}", path);
    }
  }
}

}  // namespace stoker
