#include "supervisor/instance/slab_link.h"

#include <algorithm>
#include <csignal>
#include <stop_token>

#include "base/finally.h"
#include "base/text.h"
#include "ipc/lifeline.h"
#include "ipc/slab_call.h"
#include "supervisor/instance/process_state.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

// Gives the processes that have been told to connect, with the pids that they know themselves by.
std::map<pid_t, pid_t> call_slab_threads(const std::vector<pid_t>& pids, const SlabCall& call) {
  std::map<pid_t, pid_t> called;
  for (const pid_t pid : pids) {
    const std::vector<pid_t> threads = threads_named(pid, kSlabThread);
    // The thread that holds a lifeline has taken the same name from the one that started it.
    if (!threads.empty() && call.ring(pid, threads.front())) called[pid] = inner_pid(pid);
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
  const auto call = std::make_shared<SlabCall>();
  Task<std::map<pid_t, pid_t>> calling = in_thread([pids, call] { return call_slab_threads(pids, *call); });
  std::map<pid_t, pid_t> awaited = co_await calling;
  while (!awaited.empty()) {
    co_await readable(call->fd());
    SlabCall::Answer answer = call->accept();
    const pid_t pid = answer.process;
    if (!awaited.contains(pid)) continue;
    peers_[pid].inner_pid = awaited.extract(pid).mapped();
    peers_[pid].link.emplace(
        std::move(answer.socket), [this, pid](Frame frame) { receive(pid, decode<SlabMessage>(std::move(frame))); },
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
    if (slab->device > UINT8_MAX) throw Error("a slab is on an impossible GPU");
    (slab->borrowed ? borrowed_ : held_).push_back(std::move(*slab));
  } else if (auto* attached = std::get_if<SlabsAttached>(&message)) {
    peer.state = Peer::State::kAttached;
    peer.shares_memory = attached->shares_memory;
    if (!attached->obstacle.empty()) obstacle_ = formatted("process {} {}", pid, one_line(attached->obstacle));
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

// A process hangs up after it has detached, and only then may it be dumped. A standby's processes are idle.
void SlabLink::on_hang_up(pid_t pid) {
  Peer& peer = peers_.at(pid);
  if (peer.state == Peer::State::kAsked && failure_.empty()) failure_ = formatted("process {} has ended", pid);
  const bool was_idle = std::exchange(peer.state, Peer::State::kHungUp) == Peer::State::kIdle;
  changed_.notify_all();
  if (was_idle) on_death_(pid);
}

// A process that has exited in good order, or was asked to end, may have a successor in the same instance, which needs
// the memory. That is not so for a rank, for which the others would wait.
Task<> SlabLink::watch_lifeline(pid_t pid, UniqueFd lifeline) {
  const bool died = co_await until_lifeline_ends(std::move(lifeline));
  const Peer& peer = peers_.at(pid);
  if (peer.shares_memory || (died && !is_ending_by(pid, SIGTERM))) co_return on_death_(pid);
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
  obstacle_.clear();
  const Finally forget([this] {
    held_before_.clear();
    borrowed_.clear();
  });
  co_await ask_all(ShareSlabs{keep_mapped}, keep_mapped ? Peer::State::kAttached : Peer::State::kHungUp);
  try {
    find_owners();
  } catch (const Error& error) {
    if (!keep_mapped) throw;
    if (obstacle_.empty()) obstacle_ = error.what();
  }
}

void SlabLink::find_owners() {
  loans_.clear();
  if (borrowed_.empty()) return;
  const auto before = [](int first, int second) { return compare_open_files(first, second) < 0; };
  std::map<int, const Slab*, decltype(before)> owned;
  for (const Slab& slab : held_) owned.emplace(slab.fd.get(), &slab);
  for (const Slab& slab : borrowed_) {
    const auto found = owned.find(slab.fd.get());
    if (found == owned.end()) fail("one of its processes has imported GPU memory that none of them owns");
    loans_.push_back({slab.process, slab.address, found->second->process, found->second->address});
  }
}

Task<std::vector<Slab>> SlabLink::detach() {
  co_await collect(false);
  peers_.clear();
  std::ranges::stable_sort(held_, {}, &Slab::device);
  co_return take();
}

Task<> SlabLink::share() { return collect(true); }

void SlabLink::give(Slab slab) {
  const auto peer = std::ranges::find(peers_, slab.process, [](const auto& entry) { return entry.second.inner_pid; });
  if (peer == peers_.end()) fail("the process that had the slab at {:#x} has gone", slab.address);
  peer->second.link->send(encode<SlabMessage>(std::move(slab)));
}

void SlabLink::map(const std::vector<Slab>& slabs, const std::vector<Loan>& loans) {
  for (const Slab& slab : slabs) {
    if (!slab.fd || !mapped_.emplace(slab.process, slab.address).second) continue;
    give(duplicate(slab));
    for (const Loan& loan : loans) {
      if (loan.owner == slab.process && loan.address == slab.address)
        give({loan.borrower, loan.borrowed_as, slab.bytes, duplicate(slab.fd.get()), slab.device, true});
    }
  }
}

Task<> SlabLink::attach(std::vector<Slab> slabs, const std::vector<Loan>& loans) {
  held_ = std::move(slabs);
  map(held_, loans);
  mapped_.clear();
  return ask_all(AttachSlabs{}, Peer::State::kAttached);
}

}  // namespace stoker
