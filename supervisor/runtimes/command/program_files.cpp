#include "supervisor/runtimes/command/program_files.h"

#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/text.h"

namespace stoker {
namespace {

// docs/reference/own-engine.md lists these too.
constexpr std::string_view kVariablesOfOneRun =
    "INVOCATION_ID JOURNAL_STREAM SYSTEMD_EXEC_PID MAINPID MANAGERPID* LISTEN_FD* LISTEN_PID* NOTIFY_SOCKET WATCHDOG_* "
    "MEMORY_PRESSURE_* "
    "_ PWD OLDPWD SHLVL TERM TERM_* COLORTERM COLUMNS LINES LS_COLORS SSH_* SUDO_* TMUX* STY WINDOWID XDG_SESSION_* "
    "HOSTNAME POD_NAME POD_UID POD_IP POD_IPS NODE_NAME HOST_IP "
    "CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES STOKER_*";

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

std::map<std::string, std::string> environment_of(const CommandConfig& command) {
  std::map<std::string, std::string> env = command.env;
  env.merge(inherited_environment());
  return env;
}

// A program may use a path as it was given, or with its links resolved.
void add_both_spellings(const fs::path& path, std::vector<std::string>& to) {
  std::error_code unreadable;
  for (std::string spelling : {path.lexically_normal(), fs::weakly_canonical(path, unreadable)}) {
    if (spelling.ends_with('/')) spelling.pop_back();
    if (!spelling.empty() && std::ranges::count(to, spelling) == 0) to.push_back(std::move(spelling));
  }
}

}  // namespace

bool is_watched(const WorkerConfig& worker) {
  return worker.command && (why_no_namespaces().empty() || worker.standby + worker.parked > 0);
}

fs::path find_program(const CommandConfig& command) {
  const std::string& name = command.argv.front();
  if (name.find('/') != std::string::npos) return (command.cwd / name).lexically_normal();
  const std::string path = environment_of(command)["PATH"];
  for (const std::string_view folder : split(path, ':')) {
    fs::path candidate = command.cwd / folder / name;
    if (is_file(candidate) && ::access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return {};
}

std::vector<fs::path> program_files(const CommandConfig& command) {
  std::set<fs::path> files;
  for (const fs::path& named : command.depends_on_files) {
    if (!fs::exists(named)) fail_input("depends_on_files names {}, which does not exist", named.string());
    if (!fs::is_directory(named)) {
      files.insert(named);
      continue;
    }
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(named)) {
      if (is_file(entry)) files.insert(entry);
    }
  }
  return {files.begin(), files.end()};
}

InputRules input_rules(const CommandConfig& command, const std::vector<fs::path>& own_folders) {
  std::error_code missing;
  InputRules rules{.temporary_folders = {"/tmp", "/var/tmp"},
                   .web_ports = {"80", "443"},
                   .cwd = fs::weakly_canonical(command.cwd, missing)};
  for (const fs::path& path : command.ignore_files) add_both_spellings(path, rules.ignored);
  const std::string mounts = read_if_present("/proc/self/mounts");
  for (const std::string_view line : split(mounts, '\n')) {
    const std::vector<std::string_view> fields = split(line, ' ');
    if (fields.size() > 2 && (fields[2] == "proc" || fields[2] == "sysfs")) rules.ignored.emplace_back(fields[1]);
  }
  // A user may keep the program itself in the state folder.
  for (const fs::path& folder : own_folders) {
    if (!has_path_prefix(command.cwd.native(), folder.native())) add_both_spellings(folder, rules.ignored);
  }
  for (const auto& [name, value] : environment_of(command)) {
    if (value.empty()) continue;
    if (name == "TMPDIR") add_both_spellings(command.cwd / value, rules.temporary_folders);
    if (to_lower(name).ends_with("_proxy") || name == "HF_ENDPOINT")
      rules.web_ports.emplace_back(split(split(value, ':').back(), '/').front());
    const bool names_cache = name.find("CACHE") != std::string::npos || name == "HF_HOME";
    if (names_cache && value.front() == '/') add_both_spellings(value, rules.caches);
  }
  return rules;
}

Identity inherited_variables(const CommandConfig& command) {
  constexpr size_t kDigits = 16;
  std::vector<std::string> patterns = command.ignore_env;
  for (const std::string_view pattern : split(kVariablesOfOneRun, ' ')) patterns.emplace_back(pattern);
  Identity identity;
  for (const auto& [name, value] : inherited_environment()) {
    const auto matches = [&name](const std::string& pattern) {
      return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
    };
    if (command.env.contains(name) || name == "PORT" || std::ranges::any_of(patterns, matches)) continue;
    identity[kVariableSign + name] = hash_text(name + '=' + value).hex().substr(0, kDigits);
  }
  return identity;
}

}  // namespace stoker
