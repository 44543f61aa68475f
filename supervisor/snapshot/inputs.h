#pragma once

#include <string>
#include <vector>

#include "supervisor/process/access.h"
#include "supervisor/process/write_watcher.h"
#include "supervisor/snapshot/manifest.h"

// Which of the paths that a program has used are its inputs: those that would make a fresh start go differently if they
// changed. docs/reference/own-engine.md gives the rules. All of it blocks.

namespace stoker {

struct InputRules {
  std::vector<std::string> ignored;            // patterns for matches_path()
  std::vector<std::string> caches;             // folders, besides those that their names give away
  std::vector<std::string> temporary_folders;  // such as /tmp
  std::vector<std::string> web_ports;          // 80, 443, and those of proxies
  std::string cwd;                             // what lies here is no cache, even if the folder is in one
};

struct Inputs {
  std::vector<FileStamp> files;        // by path
  std::vector<std::string> temporary;  // the files and folders that it made with mkstemp() and mkdtemp()
};

// Which files to read for their checksums. with_checksums() can fill in the others later.
enum class Reading : uint8_t { kNone, kOwnSmallFiles, kAll };

// Throws an Error if someone else has changed an input since the program first used it, for then the program holds
// what is no longer on disk.
Inputs find_inputs(const std::vector<Access>& accesses, const InputRules& rules, Reading reading = Reading::kAll);

// Empty unless a service is among them. Then it says which one, and how to exclude it.
std::string why_not_comparable(const std::vector<FileStamp>& inputs);

// Whether it belongs to the system's libraries, or to a package of Python or Node.
bool is_installed(const std::string& path);

// Whether a file of this name is left out of a folder's contents: a log or a dot file.
bool is_noise(std::string_view name);

// An input that is no longer as it was stamped.
struct InputChange {
  enum class By : uint8_t {
    kWorker,   // its saved state
    kUnknown,  // the worker may have done it
    kOthers,   // a deployment
  };

  std::string path;
  std::string how;  // such as "has changed"
  By by = By::kOthers;
  bool rewritten = false;  // a file that it had read has other contents, as opposed to a name that has come or gone

  std::string describe() const { return path + " " + how; }
};

// With `only_workers`, it leaves out the changes of others, and reads no file for their sake. Without,
// it leaves out those that follow the first rewritten file.
std::vector<InputChange> find_changes(const std::vector<FileStamp>& inputs, const WriteWatcher& writes,
                                      bool only_workers);

}  // namespace stoker
