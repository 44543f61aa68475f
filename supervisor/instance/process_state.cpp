#include "supervisor/instance/process_state.h"

#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace stoker {
namespace {

// The text after the label, or nothing if the process has gone.
std::string status_field(pid_t pid, std::string_view label) {
  try {
    const std::string status = read_file(formatted("/proc/{}/status", pid));
    const size_t start = status.find(formatted("\n{}:\t", label));
    return start == std::string::npos ? "" : status.substr(start + label.size() + 3);
  } catch (const Error&) {
    return "";
  }
}

// Of the fields in proc_pid_stat(5), counted from the one after the name.
constexpr size_t kFlags = 6;
constexpr size_t kExitCode = 49;

// Throws an Error if the process has gone.
uint64_t stat_field(pid_t pid, size_t index) {
  const std::string stat = read_file(formatted("/proc/{}/stat", pid));
  const std::vector<std::string_view> fields = split(trim(std::string_view(stat).substr(stat.rfind(')') + 1)), ' ');
  return index < fields.size() ? std::stoull(std::string(fields[index])) : 0;
}

}  // namespace

bool stopped_by_signal(pid_t pid) { return status_field(pid, "State").starts_with('T'); }

bool is_dying(pid_t pid) {
  constexpr uint64_t kExiting = 4;  // PF_EXITING
  try {
    return (stat_field(pid, kFlags) & kExiting) != 0 && stat_field(pid, kExitCode) != 0;
  } catch (const Error&) {
    return ::kill(pid, 0) != 0 && errno == ESRCH;
  }
}

bool is_ending_by(pid_t pid, int signal) {
  try {
    return std::cmp_equal(stat_field(pid, kExitCode), signal);
  } catch (const Error&) {
    return false;
  }
}

bool being_killed(pid_t pid) {
  const std::string pending = status_field(pid, "ShdPnd");
  return pending.empty() || ((std::strtoull(pending.c_str(), nullptr, 16) >> (SIGKILL - 1)) & 1) != 0;
}

}  // namespace stoker
