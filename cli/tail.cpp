#include "cli/tail.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "supervisor/records/log_file.h"

namespace stoker {
namespace {

// Reads whole lines from whichever file has the name, finishing one before it goes on to the next.
class Follower {
 public:
  explicit Follower(fs::path path) : path_(std::move(path)) {}

  std::string new_lines() {
    UniqueFd latest(::open(path_.c_str(), O_RDONLY | O_CLOEXEC));
    if (!latest && errno != ENOENT) fail_errno("cannot open {}", path_.string());
    read_on();
    if (latest && (!file_ || inode_of(latest) != inode_of(file_))) {
      file_ = std::move(latest);
      unfinished_ += '\n';  // the earlier file may end in half a line
      read_on();
    }
    std::string lines = unfinished_.substr(0, unfinished_.rfind('\n') + 1);
    unfinished_.erase(0, lines.size());
    return lines;
  }

 private:
  static ino_t inode_of(const UniqueFd& file) {
    struct stat status{};
    ::fstat(file.get(), &status);
    return status.st_ino;
  }

  void read_on() {
    std::array<char, 65536> block{};
    ssize_t got = 0;
    while (file_ && (got = ::read(file_.get(), block.data(), block.size())) > 0) unfinished_.append(block.data(), got);
  }

  fs::path path_;
  UniqueFd file_;
  std::string unfinished_;
};

void give_last(std::string_view text, size_t count, const std::function<void(std::string_view)>& on_line,
               const std::function<bool(std::string_view)>& wanted) {
  const std::vector<std::string_view> lines = split(text, '\n');
  std::vector<std::string_view> latest_first;
  for (auto line = lines.rbegin(); line != lines.rend() && (count == 0 || latest_first.size() < count); ++line) {
    if (!line->empty() && (!wanted || wanted(*line))) latest_first.push_back(*line);
  }
  std::for_each(latest_first.rbegin(), latest_first.rend(), on_line);
}

}  // namespace

void tail(const fs::path& path, size_t count, bool follow, const std::function<void(std::string_view)>& on_line,
          const std::function<bool(std::string_view)>& wanted) {
  const UniqueFd changes(follow ? ::inotify_init1(IN_CLOEXEC) : -1);
  if (follow && ::inotify_add_watch(changes.get(), path.parent_path().c_str(), IN_MODIFY | IN_CREATE) < 0) {
    fail_errno("cannot watch {}", path.parent_path().string());
  }
  Follower follower(path);
  const fs::path previous = LogFile::previous(path);
  const std::string earlier = fs::exists(previous) ? read_file(previous) : "";
  give_last(earlier + follower.new_lines(), count, on_line, wanted);

  std::array<char, 4096> notices{};
  while (follow && ::read(changes.get(), notices.data(), notices.size()) > 0)
    give_last(follower.new_lines(), 0, on_line, wanted);
}

}  // namespace stoker
