#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/file.h"
#include "supervisor/async/task.h"
#include "supervisor/process/exit_status.h"

namespace stoker {

struct RunOptions {
  std::map<std::string, std::string> env;  // set on top of this process's environment
  fs::path cwd;                            // empty for this process's
  bool inherit_errors = false;             // standard error is this process's, as a progress bar needs
  bool isolated = false;                   // as in a Launch
  std::string user;                        // likewise
  fs::path shared_memory_at;               // a folder in whose place an isolated program finds its own /dev/shm
};

struct ProgramResult {
  ExitStatus status;
  std::string output;      // the last 16 MiB of standard output
  std::string errors;      // likewise of standard error, unless it was inherited
  UniqueFd shared_memory;  // an isolated program's /dev/shm, with what it has left there
};

// Runs a program to its end. Throws an Error if it cannot be started or is still running at the deadline. Like a
// Sandbox, it leaves no process behind, also when it is cancelled.
Task<ProgramResult> run_program(std::vector<std::string> argv, Instant deadline, RunOptions options);
Task<ProgramResult> run_program(std::vector<std::string> argv, Instant deadline);

}  // namespace stoker
