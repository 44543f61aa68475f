#include "ipc/slab_call.h"

#include <linux/kcmp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "base/hash.h"
#include "ipc/abstract_address.h"

namespace stoker {
namespace {

constexpr int kSignal = 60;

AbstractAddress address_of(uint64_t number) { return AbstractAddress(formatted("stoker-slabs-{:016x}", number)); }

}  // namespace

SlabCall::SlabCall()
    : number_(random_u64()), listener_(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  const AbstractAddress address = address_of(number_);
  if (::bind(fd(), address.get(), address.size()) != 0 || ::listen(fd(), SOMAXCONN) != 0)
    fail_errno("cannot listen for its slabs");
}

bool SlabCall::ring(pid_t process, pid_t thread) const {
  siginfo_t info{.si_signo = kSignal, .si_code = SI_QUEUE};
  info.si_value.sival_ptr = reinterpret_cast<void*>(number_);
  return ::syscall(SYS_rt_tgsigqueueinfo, process, thread, kSignal, &info) == 0;
}

SlabCall::Answer SlabCall::accept() const {
  UniqueFd socket(::accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC));
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return {};
  return {std::move(socket), peer.pid};
}

UniqueFd answer_slab_call() {
  sigset_t wanted;
  ::sigemptyset(&wanted);
  ::sigaddset(&wanted, kSignal);
  siginfo_t info{};
  if (::sigwaitinfo(&wanted, &info) != kSignal) return {};
  const AbstractAddress address = address_of(reinterpret_cast<uint64_t>(info.si_value.sival_ptr));
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return ::connect(socket.get(), address.get(), address.size()) == 0 ? std::move(socket) : UniqueFd();
}

std::strong_ordering compare_open_files(int first, int second) {
  const int64_t order = ::syscall(SYS_kcmp, ::getpid(), ::getpid(), KCMP_FILE, first, second);
  if (order < 0) fail_errno("cannot compare descriptors with kcmp");
  if (order == 0) return std::strong_ordering::equal;
  return order == 1 ? std::strong_ordering::less : std::strong_ordering::greater;
}

}  // namespace stoker
