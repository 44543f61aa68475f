#include "supervisor/daemon/systemd.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "supervisor/async/wait.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

constexpr int kFirstListener = 3;

std::string take_variable(const char* name) {
  const char* found = std::getenv(name);
  std::string value = found == nullptr ? "" : found;
  ::unsetenv(name);
  return value;
}

int64_t take_number(const char* name, int64_t fallback) { return to_number(take_variable(name)).value_or(fallback); }

int socket_option(int fd, int option) {
  int value = 0;
  socklen_t size = sizeof value;
  ::getsockopt(fd, SOL_SOCKET, option, &value, &size);
  return value;
}

UniqueFd adopt_listener(int fd) {
  if (socket_option(fd, SO_PROTOCOL) != IPPROTO_TCP || socket_option(fd, SO_ACCEPTCONN) == 0) {
    fail_input(
        "descriptor {} from systemd is not a TCP listener; the socket unit needs ListenStream=HOST:PORT and Accept=no",
        fd);
  }
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  return UniqueFd(fd);
}

}  // namespace

// The variables that end in _PID tell ours from those that an ancestor was given.
Systemd::Systemd() : address_(take_variable("NOTIFY_SOCKET")) {
  const int64_t listeners = take_number("LISTEN_FDS", 0);
  take_variable("LISTEN_FDNAMES");
  if (take_number("LISTEN_PID", 0) == ::getpid()) {
    for (int i = 0; i < listeners; ++i) listeners_.push_back(adopt_listener(kFirstListener + i));
  }
  const std::chrono::microseconds limit(take_number("WATCHDOG_USEC", 0));
  if (take_number("WATCHDOG_PID", ::getpid()) == ::getpid()) watchdog_limit_ = limit;

  if (address_.empty()) return;
  if (address_.front() == '@') address_.front() = '\0';
  socket_.reset(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

std::vector<std::string> Systemd::variables() const {
  if (address_.empty()) return {};
  return {
      "NOTIFY_SOCKET=" + (address_.front() == '\0' ? '@' + address_.substr(1) : address_),
      formatted("WATCHDOG_USEC={}", std::chrono::duration_cast<std::chrono::microseconds>(watchdog_limit_).count())};
}

void Systemd::notify(std::string_view message) const {
  if (address_.empty()) return;
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t size = offsetof(sockaddr_un, sun_path) + address_.copy(address.sun_path, sizeof address.sun_path);
  if (::sendto(socket_.get(), message.data(), message.size(), 0, reinterpret_cast<sockaddr*>(&address), size) < 0) {
    log_warning("cannot send {} to systemd: {}", message, errno_text(errno));
  }
}

Task<> Systemd::feed_watchdog() const {
  while (watchdog_limit_ > Duration::zero()) {
    notify("WATCHDOG=1");
    co_await sleep_for(watchdog_limit_ / 3);  // one may be lost
  }
}

}  // namespace stoker
