#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "ipc/slab_protocol.h"
#include "supervisor/async/job.h"
#include "supervisor/async/link.h"
#include "supervisor/memory/slabs.h"

namespace stoker {

// The supervisor's side of ipc/slab_protocol.h, for all the processes of one instance. It holds the slabs that they
// have attached, so that those outlive them. Its tasks have no deadlines, and throw an Error.
class SlabLink {
 public:
  // `on_death` is given a process that has died, and that the instance cannot do without.
  explicit SlabLink(std::function<void(pid_t)> on_death) : on_death_(std::move(on_death)) {}
  SlabLink(SlabLink&&) = delete;

  // Connects to those of the processes that have slabs, unless it has already. The others need this first.
  Task<> connect(std::vector<pid_t> pids);
  // Takes the slabs out of the processes, which then hold nothing of this link. They come in the order of their
  // devices.
  Task<std::vector<Slab>> detach();
  // Has the processes map those of the slabs that have descriptors, so that attach() has less to do.
  void map(const std::vector<Slab>& slabs, const std::vector<Loan>& loans);
  Task<> attach(std::vector<Slab> slabs, const std::vector<Loan>& loans);
  // Comes to hold the slabs that the processes have attached already.
  Task<> share();

  // As detach() or share() last found them. After share(): empty if a checkpoint could follow detach().
  const std::vector<Loan>& loans() const { return loans_; }
  const std::string& obstacle() const { return obstacle_; }

  bool connected() const { return !peers_.empty(); }

  // For the two sides of an exec.
  const std::vector<Slab>& held() const { return held_; }
  void hold(Slab slab) { held_.push_back(std::move(slab)); }

  // For when the processes have gone.
  std::vector<Slab> take() { return std::exchange(held_, {}); }

 private:
  struct Peer {
    enum class State : uint8_t { kIdle, kAsked, kAttached, kDetached, kHungUp };

    pid_t inner_pid = 0;
    State state = State::kIdle;
    bool shares_memory = false;
    std::optional<Link> link;
    Job lifeline;
  };

  void receive(pid_t pid, SlabMessage message);
  void on_hang_up(pid_t pid);
  Task<> ask_all(SlabMessage request, Peer::State awaited);
  Task<> collect(bool keep_mapped);
  void find_owners();
  void give(Slab slab);
  Task<> watch_lifeline(pid_t pid, UniqueFd lifeline);

  std::function<void(pid_t)> on_death_;
  std::vector<Slab> held_;
  std::vector<Slab> held_before_;                // while the processes say anew which they have
  std::set<std::pair<pid_t, uint64_t>> mapped_;  // the processes and addresses of what map() has sent
  std::vector<Slab> borrowed_;                   // until their owners have been found
  std::vector<Loan> loans_;
  std::string obstacle_;
  std::string failure_;
  Condition changed_;
  std::map<pid_t, Peer> peers_;
};

// Waits until the holder of a lifeline has let go of it, and gives true if it died.
Task<bool> until_lifeline_ends(UniqueFd lifeline);

}  // namespace stoker
