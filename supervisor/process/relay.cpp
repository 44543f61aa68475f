#include "supervisor/process/relay.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/fsuid.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <mutex>
#include <thread>

#include "base/background.h"
#include "base/error.h"
#include "base/units.h"
#include "supervisor/process/addresses.h"

namespace stoker {
namespace {

constexpr std::chrono::milliseconds kRetryInterval(100);

struct SocketFiles {
  struct File {
    UniqueFd folder;
    std::string name;
    ino_t inode = 0;
  };

  std::mutex mutex;
  std::vector<File> all;
};

// Never destroyed, as the threads here never end.
SocketFiles& socket_files() {
  static auto* const files = new SocketFiles;
  return *files;
}

void remember_socket_file(const fs::path& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) != 0) return;
  UniqueFd folder(::open(fs::absolute(path).parent_path().c_str(), O_PATH | O_CLOEXEC));
  const std::scoped_lock lock(socket_files().mutex);
  socket_files().all.push_back({std::move(folder), path.filename(), status.st_ino});
}

const sockaddr* as_address(const std::string& bytes) { return reinterpret_cast<const sockaddr*>(bytes.data()); }
bool is_unix(const std::string& address) { return as_address(address)->sa_family == AF_UNIX; }
std::string name_in(const std::string& address) { return address.substr(offsetof(sockaddr_un, sun_path)); }

UniqueFd make_socket(const MovedListener& listener) {
  UniqueFd socket(::socket(as_address(listener.from)->sa_family, listener.type | SOCK_CLOEXEC, 0));
  if (!socket) fail_errno("cannot create a socket");
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}

// A read has room for any one packet, unless its sender has enlarged its buffer.
void pass_bytes(const UniqueFd& from, const UniqueFd& to) {
  std::string buffer(256 * kKiB, '\0');
  ssize_t got = 0;
  while ((got = ::read(from.get(), buffer.data(), buffer.size())) > 0) {
    if (::send(to.get(), buffer.data(), got, MSG_NOSIGNAL) != got) break;
  }
  ::shutdown(to.get(), got == 0 ? SHUT_WR : SHUT_RDWR);
}

// The program may ask who is calling, and must not be told that it is root. The caller's right to the socket's file has
// been checked at the old address.
void pass_connection(const UniqueFd& caller, const MovedListener& listener) {
  if (is_unix(listener.from)) {
    ucred peer{};
    socklen_t bytes = sizeof peer;
    if (::getsockopt(caller.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes) != 0) return;
    if (!act_as({.user = peer.uid, .group = peer.gid})) return;
    ::setfsuid(0);
  }
  const UniqueFd program = make_socket(listener);
  if (::connect(program.get(), as_address(listener.to), listener.to.size()) != 0) return;
  const std::jthread answers([&] { pass_bytes(program, caller); });
  pass_bytes(caller, program);
}

// The init must survive any lack of threads or descriptors.
void in_background(std::function<void()> work) {
  const auto attempt = [](const std::function<void()>& step) {
    try {
      step();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the caller finds its connection closed
    }
  };
  attempt([&] { run_in_background([=] { attempt(work); }); });
}

void accept_callers(const UniqueFd& socket, const MovedListener& listener) {
  while (true) {
    const auto caller = std::make_shared<UniqueFd>(::accept4(socket.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (*caller) {
      in_background([caller, listener] { pass_connection(*caller, listener); });
    } else {
      std::this_thread::sleep_for(kRetryInterval);
    }
  }
}

// A socket's file gets the group and mode of the program's own, and takes the place of one that a dead copy has left.
UniqueFd listen_at_old_address(const MovedListener& listener) {
  UniqueFd socket = make_socket(listener);
  const std::string path = is_unix(listener.from) ? name_in(listener.from).c_str() : "";
  struct stat status{};
  if (!listener.folder.empty() && ::chdir(listener.folder.c_str()) != 0) return {};
  if (::lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode)) ::unlink(path.c_str());
  if (::bind(socket.get(), as_address(listener.from), listener.from.size()) != 0) return {};
  if (!path.empty() && ::lstat(name_in(listener.to).c_str(), &status) == 0) {
    remember_socket_file(path);
    std::ignore = ::lchown(path.c_str(), status.st_uid, status.st_gid);
    ::chmod(path.c_str(), status.st_mode & ACCESSPERMS);
  }
  return ::listen(socket.get(), SOMAXCONN) == 0 ? std::move(socket) : UniqueFd();
}

// Removes from `listeners` those whose addresses it has taken. One port may have a listener for each family.
void take_free_addresses(std::vector<MovedListener>& listeners, const Credentials& program) {
  AddressClaims claims;
  std::set<uint16_t> ports;
  std::erase_if(listeners, [&](const MovedListener& listener) {
    if (is_unix(listener.from)) {
      if (!claims.claim_name(name_in(listener.from))) return false;
    } else {
      const uint16_t port = ntohs(reinterpret_cast<const sockaddr_in*>(listener.from.data())->sin_port);
      if (!ports.contains(port) && !claims.claim_port(port)) return false;
      ports.insert(port);
    }
    const auto socket = std::make_shared<UniqueFd>();
    const auto listen = [&] { *socket = listen_at_old_address(listener); };
    program.user == 0 || !is_unix(listener.from) ? listen() : with_file_rights_of(program, listen);
    if (*socket) in_background([socket, listener] { accept_callers(*socket, listener); });
    return static_cast<bool>(*socket);
  });
}

}  // namespace

void relay_to(std::vector<MovedListener> listeners, Credentials program) {
  if (listeners.empty()) return;
  in_background([listeners = std::move(listeners), program = std::move(program)] {
    if (::unshare(CLONE_FS) != 0) return;  // for chdir()
    for (std::vector<MovedListener> waiting = listeners; !waiting.empty();
         std::this_thread::sleep_for(kRetryInterval)) {
      take_free_addresses(waiting, program);
    }
  });
}

void remove_relayed_sockets() {
  const std::scoped_lock lock(socket_files().mutex);
  for (const auto& [folder, name, inode] : socket_files().all) {
    struct stat status{};
    if (::fstatat(folder.get(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) == 0 && status.st_ino == inode)
      ::unlinkat(folder.get(), name.c_str(), 0);
  }
}

}  // namespace stoker
