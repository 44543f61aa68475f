#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "supervisor/async/job.h"
#include "supervisor/async/link.h"
#include "supervisor/driver/copier_protocol.h"
#include "supervisor/driver/resident.h"

namespace stoker {

// The stoker-copier of one GPU, or of the CPU. Its process starts when it is needed, is replaced if it dies, and ends
// with this object, which must outlive its tasks.
class Copier {
 public:
  explicit Copier(std::string gpu_uuid) : gpu_uuid_(std::move(gpu_uuid)) {}
  Copier(Copier&&) = delete;

  // See copier_call::Copy. Gives the descriptor of a region that it created. A copier that takes `timeout` longer than
  // a slow disk would is killed. After an Error or a cancellation, `to` may still be written to.
  // `on_moving` may be called meanwhile; see copier_call::Moving.
  Task<UniqueFd> copy(RegionHandle from, RegionHandle to, std::vector<Span> spans, Duration timeout,
                      std::function<void()> on_moving = {});

  // The same holds for this.
  Task<copier_call::Copied> work_on_slabs(copier_call::SlabWork work, Duration timeout,
                                          std::function<void()> on_moving = {});

  // Keeps a memfd pinned, in the background. It must stay open until unpin().
  void pin(int fd);
  void unpin(int fd);

  // See copier_call::Freed. It starts no process.
  void note_freed(uint64_t bytes);

 private:
  struct Process {
    Process(Copier& owner, FdPair sockets);

    Resident program;
    Link link;
    bool dead = false;
  };

  struct Call {
    std::function<void()> on_moving;
    std::optional<copier_call::Copied> answer;
  };

  Process& process();
  Task<copier_call::Copied> await_answer(uint64_t call, uint64_t bytes, Duration timeout,
                                         std::function<void()> on_moving);
  void receive(copier_call::Reply reply);
  void give_up_on_process(const std::string& reason);
  Task<> replace_process();

  std::string gpu_uuid_;
  std::set<int> pinned_;
  std::map<uint64_t, Call> calls_;
  uint64_t next_call_ = 1;
  Condition answered_;
  std::unique_ptr<Process> process_;
  Job replacing_;
};

// Gives each device one Copier for as long as anyone holds it, so that a GPU has no copier's context without need.
class Copiers {
 public:
  // The CPU's for an empty UUID.
  std::shared_ptr<Copier> of(const std::string& gpu_uuid);

 private:
  std::map<std::string, std::weak_ptr<Copier>> copiers_;
};

}  // namespace stoker
