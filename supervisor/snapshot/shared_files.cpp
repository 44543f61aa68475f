#include "supervisor/snapshot/shared_files.h"

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <map>

#include "base/error.h"
#include "supervisor/process/procfs.h"

namespace stoker {
namespace {

struct stat status_of(const UniqueFd& fd) {
  struct stat status{};
  if (::fstat(fd.get(), &status) != 0) fail_errno("cannot examine a file in /dev/shm");
  return status;
}

// An entry itself, not to be read, and whatever takes its name later. Empty if it is not there, or is the host's.
UniqueFd pin(const UniqueFd& folder, const fs::path& name) {
  UniqueFd entry(::openat(folder.get(), name.c_str(), O_PATH | O_NOFOLLOW | O_CLOEXEC));
  if (!entry && errno != ENOENT) fail_errno("cannot examine {} in /dev/shm", name.string());
  if (entry && status_of(entry).st_dev != status_of(folder).st_dev) entry.reset();
  return entry;
}

// Step by step from /dev/shm. A path that goes on after a link fails there.
UniqueFd pin_path(const UniqueFd& shm, const fs::path& path) {
  UniqueFd place = duplicate(shm.get());
  for (const fs::path& name : path) {
    if (place) place = pin(place, name);
  }
  return place;
}

// Ring buffers are large and mostly untouched, and their holes must not become memory.
void copy_keeping_holes(const fs::path& from, const fs::path& to) {
  const UniqueFd source = open_file(from, O_RDONLY);
  const UniqueFd copy = open_file(to, O_WRONLY | O_CREAT | O_EXCL);
  if (::ftruncate(copy.get(), static_cast<off_t>(size_of(source.get()))) != 0)
    fail_errno("cannot write {}", to.string());
  for (off_t at = 0; (at = ::lseek(source.get(), at, SEEK_DATA)) >= 0;) {
    const off_t hole = ::lseek(source.get(), at, SEEK_HOLE);
    ::lseek(copy.get(), at, SEEK_SET);
    while (at < hole) {
      if (::sendfile(copy.get(), source.get(), &at, hole - at) <= 0) fail_errno("cannot write {}", to.string());
    }
  }
  if (errno != ENXIO) fail_errno("cannot read {}", from.string());
}

class Saver {
 public:
  explicit Saver(fs::path image) : image_(std::move(image)) {}

  // Saves the entry `name` of `root`, and all that is under it, as `saved_as` in /dev/shm.
  void add_tree(const UniqueFd& root, const fs::path& name, const fs::path& saved_as) {
    std::vector<fs::path> below{""};
    for (size_t next = 0; next < below.size(); ++next) {
      const fs::path inner = below[next];
      const UniqueFd entry = pin_path(root, next == 0 ? name : name / inner);
      if (!entry || !add(entry, next == 0 ? saved_as : saved_as / inner)) continue;
      for (const fs::directory_entry& listed : fs::directory_iterator(path_of(entry))) {
        below.push_back(inner / listed.path().filename());
      }
    }
  }

  std::vector<SharedFile> files;

 private:
  // True for a folder.
  bool add(const UniqueFd& entry, const fs::path& path) {
    const struct stat status = status_of(entry);
    SharedFile file{path, status.st_mode & ALLPERMS, status.st_uid, status.st_gid};
    if (file.path.size() >= PATH_MAX) fail("/dev/shm or a temporary folder has a path that is too long");
    if (S_ISREG(status.st_mode)) {
      const auto [part, is_new] =
          parts_.try_emplace({status.st_dev, status.st_ino}, formatted("shm-{}.bin", parts_.size()));
      if (is_new) copy_keeping_holes(path_of(entry), image_ / part->second);
      file.part = part->second;
    } else if (S_ISLNK(status.st_mode)) {
      file.link.resize(PATH_MAX);
      const ssize_t length = ::readlinkat(entry.get(), "", file.link.data(), file.link.size());
      if (length <= 0) fail_errno("cannot read the link {}", file.path);
      file.link.resize(length);
    } else if (!S_ISDIR(status.st_mode)) {
      return false;
    }
    files.push_back(std::move(file));
    return S_ISDIR(status.st_mode);
  }

  fs::path image_;
  std::map<std::pair<dev_t, ino_t>, std::string> parts_;
};

}  // namespace

fs::path place_of_temporary(size_t index) { return formatted("/dev/shm/.stoker-temporary-{}", index); }

std::vector<SharedFile> save_shared_files(const UniqueFd& shm, const std::vector<std::string>& temporary,
                                          const fs::path& image) {
  Saver saver(image);
  for (const fs::directory_entry& listed : fs::directory_iterator(path_of(shm))) {
    saver.add_tree(shm, listed.path().filename(), listed.path().filename());
  }
  for (size_t i = 0; i < temporary.size(); ++i) {
    const fs::path path = temporary[i];
    const size_t before = saver.files.size();
    saver.add_tree(open_file(path.parent_path(), O_PATH | O_DIRECTORY), path.filename(),
                   place_of_temporary(i).filename());
    if (saver.files.size() == before || !saver.files[before].link.empty()) fail("{} has changed", temporary[i]);
  }
  return std::move(saver.files);
}

// No process is in the sandbox yet, so only the host's folders can be in the way.
void restore_shared_files(const std::vector<SharedFile>& files, const fs::path& image, const UniqueFd& shm) {
  std::map<std::string, fs::path> restored;
  for (const SharedFile& file : files) {
    const fs::path folder = fs::path(file.path).parent_path();
    if (const UniqueFd place = pin_path(shm, folder); !place || !S_ISDIR(status_of(place).st_mode)) {
      fail("cannot restore /dev/shm/{}: this host has a folder of its own in that place", file.path);
    }
    const fs::path path = path_of(shm) / file.path;
    if (!file.link.empty()) {
      fs::create_symlink(file.link, path);
    } else if (file.part.empty()) {
      if (!fs::create_directory(path)) continue;
    } else if (const auto [first, is_new] = restored.try_emplace(file.part, path); is_new) {
      copy_keeping_holes(image / file.part, path);
    } else {
      fs::create_hard_link(first->second, path);
    }
    if (::lchown(path.c_str(), file.user, file.group) != 0 ||
        (file.link.empty() && ::chmod(path.c_str(), file.mode) != 0)) {
      fail_errno("cannot restore /dev/shm/{}", file.path);
    }
  }
}

}  // namespace stoker
