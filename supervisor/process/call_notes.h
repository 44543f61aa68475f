#pragma once

#include <functional>
#include <vector>

#include "base/mapping.h"
#include "ipc/reported_calls.h"

namespace stoker {

// The init's end of the notes that a watched program leaves in the place of waiting. A process whose place in the ring
// is taken waits for the init after all, so no call goes unreported.
class CallNotes {
 public:
  // Takes none if the program has no preloaded library.
  explicit CallNotes(bool preloaded);
  CallNotes(CallNotes&&) = delete;
  ~CallNotes();

  // Gives each note that is ready once.
  void read(const std::function<void(const CallNote&)>& take);

 private:
  Mapping mapping_;
  uint64_t next_ = 0;
  std::vector<size_t> unready_;  // places whose notes were yet to come at the last read
};

}  // namespace stoker
