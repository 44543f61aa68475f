#include "supervisor/snapshot/criu.h"

#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "base/error.h"
#include "base/install.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/process/launch.h"
#include "supervisor/process/procfs.h"
#include "supervisor/process/run_program.h"

namespace stoker {
namespace {

using namespace std::chrono_literals;

constexpr const char* kCriuVariable = "STOKER_CRIU";
constexpr std::string_view kHowToGet = "run tools/get-criu, or set STOKER_CRIU to CRIU 4.2 or later";

struct Search {
  Criu found;
  std::string why_none;
};

bool is_recent(std::string_view version) {
  const std::vector<std::string_view> numbers = split(version, '.');
  const auto number = [&](size_t i) { return i < numbers.size() ? to_number(numbers[i]).value_or(0) : 0; };
  return std::pair(number(0), number(1)) >= std::pair<int64_t, int64_t>(4, 2);
}

// The first errors name the cause, and the later ones its effects.
std::string first_errors(const ExitStatus& status, std::string_view log) {
  constexpr size_t kMaxErrors = 2;
  std::vector<std::string> errors;
  for (const std::string_view line : split(log, '\n')) {
    const size_t source = line.find("Error (");
    const size_t text = line.find("): ", source);
    const bool harmless = line.find("RLIMIT_NOFILE") != std::string_view::npos;
    if (text != std::string_view::npos && !harmless && errors.size() < kMaxErrors) {
      errors.push_back(one_line(trim(line.substr(text + 3))));
    }
  }
  if (!errors.empty()) return join(errors, "; ");
  const std::string_view last_line = split(trim(log), '\n').back();
  return formatted("it {}{}{}", status.describe(), last_line.empty() ? "" : ": ", one_line(last_line));
}

std::vector<fs::path> candidates() {
  if (const char* chosen = std::getenv(kCriuVariable); chosen != nullptr && *chosen != '\0')
    return {fs::absolute(chosen)};
  std::vector<fs::path> programs{own_program("criu/criu")};
  const char* path = std::getenv("PATH");
  const std::string folders = formatted("{}:/usr/local/sbin:/usr/sbin", path != nullptr ? path : "");
  for (const std::string_view folder : split(folders, ':')) {
    const fs::path program = fs::path(folder) / "criu";
    if (program.is_absolute() && std::ranges::find(programs, program) == programs.end()) programs.push_back(program);
  }
  std::erase_if(programs, [](const fs::path& program) { return ::access(program.c_str(), X_OK) != 0; });
  return programs;
}

bool was_killed_from_outside(const ExitStatus& status) {
  return status.signal != 0 && status.signal != SIGSEGV && status.signal != SIGABRT && status.signal != SIGILL &&
         status.signal != SIGBUS && status.signal != SIGSYS;
}

bool is_folder_on_disk(const fs::path& folder) {
  struct statfs about{};
  return ::statfs(folder.c_str(), &about) == 0 && about.f_type != TMPFS_MAGIC && !fs::is_symlink(folder);
}

// Throws a bad-input Error if the program cannot work here, and another Error if the check gave no verdict. At this
// verbosity the check's log gives the version too.
Task<Criu> check(fs::path program) {
  const std::vector<std::string> argv{program, "check", "--no-default-config", "-v3"};
  RunOptions like_a_dump{.isolated = true};  // a container's own /proc/sys is read-only
  if (is_folder_on_disk(kCriuCache.parent_path())) like_a_dump.shared_memory_at = kCriuCache.parent_path();
  const ProgramResult result = co_await run_program(argv, after(15s), like_a_dump);
  if (was_killed_from_outside(result.status)) fail("`{} check` {}", program.string(), result.status.describe());
  if (!result.status.ok())
    fail_input("{} does not work here: {}", program.string(), first_errors(result.status, result.errors));
  constexpr std::string_view kLabel = "Version: ";
  const size_t label = result.errors.find(kLabel);
  if (label == std::string::npos) fail_input("{} is not CRIU", program.string());
  const size_t start = label + kLabel.size();
  const Criu criu{program, result.errors.substr(start, result.errors.find_first_of(" \n", start) - start),
                  read_if_present(path_of(result.shared_memory) / kCriuCache.filename())};
  co_return criu;
}

// Takes the first recent CRIU that works, or else the first older one. Only a success is remembered.
Task<Search> search() {
  thread_local Search known;
  if (!known.found.program.empty()) co_return known;
  Search outcome{.why_none = why_no_namespaces()};
  if (!outcome.why_none.empty()) co_return outcome;
  std::string first_failure;
  for (const fs::path& program : candidates()) {
    try {
      const Criu criu = co_await check(program);
      if (outcome.found.program.empty() || is_recent(criu.version)) outcome.found = criu;
      if (is_recent(criu.version)) break;
    } catch (const Error& error) {
      if (error.kind() != Error::Kind::kBadInput) throw;
      if (first_failure.empty()) first_failure = error.what();
    }
  }
  if (outcome.found.program.empty()) {
    outcome.why_none = formatted("{}; {}", first_failure.empty() ? "CRIU is not installed" : first_failure, kHowToGet);
  }
  known = outcome;
  co_return outcome;
}

}  // namespace

Task<std::string> why_no_snapshots() {
  const Search outcome = co_await search();
  co_return outcome.why_none;
}

Task<Criu> find_criu() {
  const Search outcome = co_await search();
  if (!outcome.why_none.empty()) throw Error(outcome.why_none);
  co_return outcome.found;
}

// The image's folder holds no plugin, so naming it as the place for them keeps CRIU's CUDA plugin out. Connections need
// no lock, since both their ends stop together.
std::vector<std::string> Criu::command(const std::string& action, const fs::path& image) const {
  return {program,
          action,
          "--no-default-config",
          "--images-dir=" + image.string(),
          "--libdir=" + image.string(),
          "--manage-cgroups=ignore",
          "--network-lock=skip",
          "--tcp-established",
          "--file-locks"};
}

std::string Criu::explain(const ExitStatus& status, std::string_view log) const {
  const std::string cause = formatted("CRIU failed: {}", first_errors(status, log));
  return is_recent(version) ? cause : formatted("{} (this is CRIU {}; {})", cause, version, kHowToGet);
}

Duration criu_time_limit(uint64_t bytes) {
  constexpr uint64_t kSlowBytesPerSecond = 20 * kMiB;
  return 20s + std::chrono::seconds(bytes / kSlowBytesPerSecond);
}

}  // namespace stoker
