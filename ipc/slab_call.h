#pragma once

#include <sys/types.h>

#include <compare>
#include <cstdint>

#include "base/fd.h"

// How a connection is made to a thread of the library in worker/preload/gpu. See ipc/slab_protocol.h.

namespace stoker {

// The caller's end. It never blocks, and throws an Error if it cannot listen.
class SlabCall {
 public:
  SlabCall();

  // Tells that thread to connect. False if it has gone.
  bool ring(pid_t process, pid_t thread) const;
  // Readable when someone has connected.
  int fd() const { return listener_.get(); }

  struct Answer {
    UniqueFd socket;
    pid_t process = 0;  // 0 if nobody was waiting
  };
  Answer accept() const;

 private:
  uint64_t number_;
  UniqueFd listener_;
};

// The thread's end. It waits for a ring, and gives no socket if the caller has gone. The thread must block all signals.
UniqueFd answer_slab_call();

// Orders two descriptors of this process. They are equal if one is a copy of the other, which is the only way to tell
// that two stand for the same GPU memory. Throws an Error if the kernel will not say.
std::strong_ordering compare_open_files(int first, int second);

}  // namespace stoker
