#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include <array>
#include <cstdint>
#include <span>

namespace stoker {

// Makes system calls in another process, through ptrace. That process's main thread stands still while this lives, and
// then goes on with what it was doing. It blocks, and belongs to the thread that made it. Failures throw an Error.
class RemoteCalls {
 public:
  explicit RemoteCalls(pid_t pid);
  ~RemoteCalls();
  RemoteCalls(const RemoteCalls&) = delete;
  RemoteCalls& operator=(const RemoteCalls&) = delete;

  // `what` completes "cannot ... in process N".
  uint64_t call(const char* what, long number, const std::array<uint64_t, 6>& arguments);
  // Copies bytes to the free part of the thread's stack, and gives their address.
  uint64_t push(std::span<const std::byte> bytes);

 private:
  void request(int action, uint64_t address = 0, const void* data = nullptr) const;
  void await_stop(bool of_call) const;

  pid_t pid_;
  uint64_t instruction_ = 0;     // the address of a `syscall`
  uint64_t pushed_bytes_ = 128;  // which a function may use below its stack pointer
  user_regs_struct registers_{};
  uint64_t blocked_signals_ = 0;
};

}  // namespace stoker
