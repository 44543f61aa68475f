#include "supervisor/process/write_watcher.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/fanotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "base/error.h"
#include "base/text.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

constexpr size_t kMaxWrittenFiles = 100'000;

// /proc writes a space in a mount's path as \040.
std::string without_octal_escapes(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); i += text[i] == '\\' ? 4 : 1) {
    plain += text[i] == '\\' ? static_cast<char>(std::stoi(std::string(text.substr(i + 1, 3)), nullptr, 8)) : text[i];
  }
  return plain;
}

std::vector<std::string> mounts_with_files(pid_t pid) {
  std::vector<std::string> places;
  const std::string table = read_proc(pid, "mounts");
  for (const std::string_view line : split(table, '\n')) {
    const std::vector<std::string_view> fields = split(line, ' ');
    if (fields.size() < 4 || fields[2] == "autofs" || fields[2] == "nsfs" || fields[3].starts_with("ro")) continue;
    const std::string place = without_octal_escapes(fields[1]);
    const bool is_device = has_path_prefix(place, "/dev") && !place.starts_with("/dev/shm/");
    if (!is_device && !has_path_prefix(place, "/proc") && !has_path_prefix(place, "/sys")) places.push_back(place);
  }
  return places;
}

}  // namespace

WriteWatcher::WriteWatcher(bool (*is_noise)(std::string_view name))
    : is_noise_(is_noise),
      group_(::fanotify_init(FAN_CLASS_NOTIF | FAN_CLOEXEC | FAN_NONBLOCK, O_RDONLY | O_NONBLOCK | O_CLOEXEC)),
      saw_all_(group_) {}

bool WriteWatcher::has_uncollected() const {
  pollfd events{group_.get(), POLLIN};
  return ::poll(&events, 1, 0) > 0;
}

// A write through a mapping raises no event until its file is closed. A mount may be hidden, or another user's.
void WriteWatcher::watch(pid_t pid) {
  std::error_code ended;
  const fs::path mounts = fs::read_symlink(formatted("/proc/{}/ns/mnt", pid), ended);
  if (ended) return;
  bool watched = mounts != fs::read_symlink("/proc/thread-self/ns/mnt");
  for (const std::string& place : watched ? mounts_with_files(pid) : std::vector<std::string>()) {
    const std::string path = formatted("/proc/{}/root{}", pid, place);
    const bool marked = ::fanotify_mark(group_.get(), FAN_MARK_ADD | FAN_MARK_MOUNT, FAN_MODIFY | FAN_CLOSE_WRITE,
                                        AT_FDCWD, path.c_str()) == 0;
    if (!marked && errno != ENOENT && errno != EACCES) watched = false;
  }
  const std::scoped_lock lock(mutex_);
  saw_all_ = saw_all_ && watched;
}

void WriteWatcher::collect() {
  constexpr int kMostReads = 512;  // enough for a full queue, and an end even if the writers never pause
  const std::scoped_lock lock(mutex_);
  std::array<fanotify_event_metadata, 64> events{};
  for (int reads = 0; group_ && reads < kMostReads; ++reads) {
    const ssize_t got = ::read(group_.get(), events.data(), sizeof events);
    if (got < 0 && errno == EAGAIN) return;
    ++generation_;
    if (got < 0) saw_all_ = false;  // the kernel could not open the file, and has dropped its event
    for (const fanotify_event_metadata& event : std::span(events).first(std::max<ssize_t>(got, 0) / sizeof events[0])) {
      const UniqueFd file(event.fd);
      struct stat status{};
      if (::fstat(file.get(), &status) != 0 || files_.size() >= kMaxWrittenFiles) {
        saw_all_ = false;
        continue;
      }
      if (status.st_nlink > 0) files_.emplace(status.st_dev, status.st_ino);
      std::error_code unnamed;
      const fs::path path = fs::read_symlink(path_of(file), unnamed);
      if (status.st_nlink == 0 || is_noise_(path.filename().native())) continue;
      if (::stat(path.parent_path().c_str(), &status) == 0) folders_.emplace(status.st_dev, status.st_ino);
    }
  }
}

void WriteWatcher::note(const std::string& file) {
  struct stat status{};
  if (::stat(file.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return;
  const std::scoped_lock lock(mutex_);
  files_.emplace(status.st_dev, status.st_ino);
  ++generation_;
}

bool WriteWatcher::has(const std::set<FileId>& ids, const std::string& path) const {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return false;
  const std::scoped_lock lock(mutex_);
  return ids.contains({status.st_dev, status.st_ino});
}

bool WriteWatcher::wrote(const std::string& file) const { return has(files_, file); }
bool WriteWatcher::wrote_in(const std::string& folder) const { return has(folders_, folder); }

bool WriteWatcher::saw_all() const {
  const std::scoped_lock lock(mutex_);
  return saw_all_;
}

}  // namespace stoker
