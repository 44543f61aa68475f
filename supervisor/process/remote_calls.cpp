#include "supervisor/process/remote_calls.h"

#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

constexpr std::string_view kSyscall = "\x0f\x05";
constexpr int kCallStop = SIGTRAP | 0x80;
constexpr uint64_t kLargestErrno = 4095;

// Every process has one in the code that the kernel maps into it.
uint64_t find_syscall_instruction(pid_t pid) {
  const std::vector<ProcessMapping> all = mappings_of(pid);
  const auto vdso = std::ranges::find(all, "[vdso]", &ProcessMapping::name);
  if (vdso == all.end()) fail("process {} has ended", pid);
  std::string code(vdso->end - vdso->start, '\0');
  const UniqueFd memory = open_file(formatted("/proc/{}/mem", pid), O_RDONLY);
  if (::pread(memory.get(), code.data(), code.size(), static_cast<off_t>(vdso->start)) < 0) {
    fail_errno("cannot read the memory of process {}", pid);
  }
  const size_t at = code.find(kSyscall);
  if (at == std::string::npos) fail("cannot find a system call in process {}", pid);
  return vdso->start + at;
}

}  // namespace

RemoteCalls::RemoteCalls(pid_t pid) : pid_(pid) {
  if (::ptrace(PTRACE_SEIZE, pid, nullptr, PTRACE_O_TRACESYSGOOD) != 0) fail_errno("cannot trace process {}", pid);
  request(PTRACE_INTERRUPT);
  await_stop(false);
  request(PTRACE_GETREGS, 0, &registers_);
  // Most threads are stopped in a call, and that spares reading the list of a large process's mappings.
  std::array<char, sizeof(uint64_t)> code{};
  instruction_ = registers_.rip - kSyscall.size();
  ::syscall(SYS_ptrace, PTRACE_PEEKTEXT, pid, instruction_, code.data());
  if (std::string_view(code.data(), kSyscall.size()) != kSyscall) instruction_ = 0;
  request(PTRACE_GETSIGMASK, sizeof blocked_signals_, &blocked_signals_);
  const uint64_t all = ~uint64_t{0};
  request(PTRACE_SETSIGMASK, sizeof all, &all);
}

// The kernel restarts an interrupted call only on its way out of the kind of stop that the registers were taken in.
RemoteCalls::~RemoteCalls() {
  try {
    request(PTRACE_INTERRUPT);
    request(PTRACE_CONT);
    await_stop(false);
    request(PTRACE_SETREGS, 0, &registers_);
    request(PTRACE_SETSIGMASK, sizeof blocked_signals_, &blocked_signals_);
    request(PTRACE_DETACH);
  } catch (const Error&) {
    // It has been killed, and its parent hears of that only after its tracer.
    TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, __WALL));
  }
}

uint64_t RemoteCalls::call(const char* what, long number, const std::array<uint64_t, 6>& arguments) {
  if (instruction_ == 0) instruction_ = find_syscall_instruction(pid_);
  user_regs_struct registers = registers_;
  registers.rip = instruction_;
  registers.orig_rax = ~uint64_t{0};  // no call to restart
  registers.rax = number;
  std::tie(registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9) =
      std::tuple_cat(arguments);
  request(PTRACE_SETREGS, 0, &registers);
  for (int stop = 0; stop < 2; ++stop) {  // as the call begins, and as it ends
    request(PTRACE_SYSCALL);
    await_stop(true);
  }
  request(PTRACE_GETREGS, 0, &registers);
  if (-registers.rax - 1 < kLargestErrno) {
    errno = static_cast<int>(-registers.rax);
    fail_errno("cannot {} in process {}", what, pid_);
  }
  return registers.rax;
}

uint64_t RemoteCalls::push(std::span<const std::byte> bytes) {
  pushed_bytes_ += bytes.size();
  const uint64_t address = registers_.rsp - pushed_bytes_;
  const UniqueFd memory = open_file(formatted("/proc/{}/mem", pid_), O_WRONLY);
  if (::pwrite(memory.get(), bytes.data(), bytes.size(), static_cast<off_t>(address)) != std::ssize(bytes)) {
    fail_errno("cannot write to the stack of process {}", pid_);
  }
  return address;
}

void RemoteCalls::request(int action, uint64_t address, const void* data) const {
  if (::syscall(SYS_ptrace, action, pid_, address, data) != 0) fail_errno("cannot trace process {}", pid_);
}

// Signals that come first are passed on.
void RemoteCalls::await_stop(bool of_call) const {
  while (true) {
    int status = 0;
    if (TEMP_FAILURE_RETRY(::waitpid(pid_, &status, __WALL)) < 0 || !WIFSTOPPED(status)) {
      fail("process {} has ended", pid_);
    }
    const bool paused = status >> 16 == PTRACE_EVENT_STOP;
    if (of_call ? WSTOPSIG(status) == kCallStop : paused) return;
    if (!of_call) request(PTRACE_INTERRUPT);  // any stop uses up the one before
    ::ptrace(of_call ? PTRACE_SYSCALL : PTRACE_CONT, pid_, nullptr, paused ? 0L : long{WSTOPSIG(status)});
  }
}

}  // namespace stoker
