#include "supervisor/instance/slab_link.h"

#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <stop_token>

#include "base/finally.h"
#include "base/hash.h"
#include "ipc/abstract_address.h"
#include "ipc/lifeline.h"
#include "supervisor/instance/process_state.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

UniqueFd listen_for_slab_threads(uint64_t number) {
  const AbstractAddress address(slab_socket_name(number));
  UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (::bind(socket.get(), address.get(), address.size()) != 0 || ::listen(socket.get(), SOMAXCONN) != 0)
    fail_errno("cannot listen for its slabs");
  return socket;
}

// Gives the processes that have been told to connect, with the pids that they know themselves by.
std::map<pid_t, pid_t> call_slab_threads(const std::vector<pid_t>& pids, uint64_t number) {
  std::map<pid_t, pid_t> called;
  for (const pid_t pid : pids) {
    const std::vector<pid_t> threads = threads_named(pid, kSlabThread);
    if (threads.empty()) continue;
    siginfo_t info{.si_signo = kSlabSignal, .si_code = SI_QUEUE};
    info.si_value.sival_ptr = reinterpret_cast<void*>(number);
    // The thread that holds a lifeline has taken the same name from the one that started it.
    if (::syscall(SYS_rt_tgsigqueueinfo, pid, threads.front(), kSlabSignal, &info) == 0) called[pid] = inner_pid(pid);
  }
  return called;
}

}  // namespace

Task<bool> until_lifeline_ends(UniqueFd lifeline) {
  std::stop_source stop;
  const Finally end_thread([&stop] { stop.request_stop(); });
  Task<bool> watching =
      in_thread([fd = std::move(lifeline), token = stop.get_token()] { return wait_for_death(fd, token); });
  co_return co_await watching;
}

Task<> SlabLink::connect(std::vector<pid_t> pids) {
  std::erase_if(peers_, [](const auto& entry) { return entry.second.state == Peer::State::kHungUp; });
  std::erase_if(pids, [this](pid_t pid) { return peers_.contains(pid); });
  const uint64_t number = random_u64();
  const UniqueFd listener = listen_for_slab_threads(number);
  Task<std::map<pid_t, pid_t>> calling = in_thread([pids, number] { return call_slab_threads(pids, number); });
  std::map<pid_t, pid_t> awaited = co_await calling;
  while (!awaited.empty()) {
    co_await readable(listener.get());
    UniqueFd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    ucred caller{};
    socklen_t size = sizeof caller;
    if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &caller, &size) != 0 || !awaited.contains(caller.pid))
      continue;
    const pid_t pid = caller.pid;
    peers_[pid].inner_pid = awaited.extract(pid).mapped();
    peers_[pid].link.emplace(
        std::move(socket), [this, pid](Frame frame) { receive(pid, decode<SlabMessage>(std::move(frame))); },
        [this, pid](const std::string& /*reason*/) { on_hang_up(pid); });
  }
}

void SlabLink::receive(pid_t pid, SlabMessage message) {
  Peer& peer = peers_.at(pid);
  if (auto* slab = std::get_if<Slab>(&message)) {
    slab->process = peer.inner_pid;
    const auto given = std::ranges::find_if(held_before_, [slab](const Slab& each) {
      return each.process == slab->process && each.address == slab->address;
    });
    if (!slab->fd && given != held_before_.end()) slab->fd = std::move(given->fd);
    if (!slab->fd) failure_ = formatted("process {} has a slab that it was not given", pid);
    held_.push_back(std::move(*slab));
  } else if (auto* attached = std::get_if<SlabsAttached>(&message)) {
    peer.state = Peer::State::kAttached;
    peer.lifeline = Job(watch_lifeline(pid, std::move(attached->lifeline)));
  } else if (const auto* freed = std::get_if<SlabFreed>(&message)) {
    const auto is_it = [&](const Slab& each) {
      return each.process == peer.inner_pid && each.address == freed->address;
    };
    if (peer.state == Peer::State::kAttached) std::erase_if(held_, is_it);
    peer.link->send(encode(message));
  } else if (const auto* failure = std::get_if<SlabFailure>(&message)) {
    failure_ = formatted("process {}: {}", pid, failure->reason);
  } else {
    peer.state = Peer::State::kDetached;
  }
  changed_.notify_all();
}

// A process hangs up after it has detached, and only then may it be dumped.
void SlabLink::on_hang_up(pid_t pid) {
  Peer& peer = peers_.at(pid);
  if (peer.state == Peer::State::kAsked && failure_.empty()) failure_ = formatted("process {} has ended", pid);
  peer.state = Peer::State::kHungUp;
  changed_.notify_all();
}

// A process that has exited in good order, or was asked to end, may have a successor in the same instance, which needs
// the memory.
Task<> SlabLink::watch_lifeline(pid_t pid, UniqueFd lifeline) {
  const bool died = co_await until_lifeline_ends(std::move(lifeline));
  const Peer& peer = peers_.at(pid);
  if (died && !is_ending_by(pid, SIGTERM)) co_return on_death_(pid);
  if (peer.state == Peer::State::kAttached || peer.state == Peer::State::kHungUp)
    std::erase_if(held_, [&peer](const Slab& slab) { return slab.process == peer.inner_pid; });
}

Task<> SlabLink::ask_all(SlabMessage request, Peer::State awaited) {
  for (auto& [pid, peer] : peers_) {
    peer.lifeline = {};
    peer.state = Peer::State::kAsked;
    peer.link->send(encode(request));
  }
  const auto has_answered = [awaited](const auto& entry) {
    return entry.second.state == awaited || entry.second.state == Peer::State::kHungUp;
  };
  while (failure_.empty() && !std::ranges::all_of(peers_, has_answered)) co_await changed_.wait();
  if (!failure_.empty()) fail("{}", failure_);
}

Task<> SlabLink::collect(bool keep_mapped) {
  held_before_ = take();
  const Finally forget([this] { held_before_.clear(); });
  co_await ask_all(ShareSlabs{keep_mapped}, keep_mapped ? Peer::State::kAttached : Peer::State::kHungUp);
}

Task<std::vector<Slab>> SlabLink::detach() {
  co_await collect(false);
  peers_.clear();
  co_return take();
}

Task<> SlabLink::share() { return collect(true); }

void SlabLink::map(const std::vector<Slab>& slabs) {
  for (const Slab& slab : slabs) {
    if (!slab.fd || !mapped_.emplace(slab.process, slab.address).second) continue;
    const auto peer = std::ranges::find(peers_, slab.process, [](const auto& entry) { return entry.second.inner_pid; });
    if (peer == peers_.end()) fail("the process that had the slab at {:#x} has gone", slab.address);
    peer->second.link->send(encode<SlabMessage>(duplicate(slab)));
  }
}

Task<> SlabLink::attach(std::vector<Slab> slabs) {
  held_ = std::move(slabs);
  map(held_);
  mapped_.clear();
  return ask_all(AttachSlabs{}, Peer::State::kAttached);
}

}  // namespace stoker
