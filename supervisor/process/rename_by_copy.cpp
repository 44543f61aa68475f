#include "supervisor/process/rename_by_copy.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "base/error.h"
#include "base/hash.h"

namespace stoker {
namespace {

// The kernel gives no lease on a file that is open for writing.
bool is_being_written(const fs::path& file) {
  const UniqueFd fd(::open(file.c_str(), O_RDONLY | O_CLOEXEC));
  return ::fcntl(fd.get(), F_SETLEASE, F_RDLCK) != 0 && errno == EAGAIN;
}

void copy_durably(const fs::path& from, const fs::path& to) {
  if (fs::is_symlink(from)) return fs::copy_symlink(from, to);
  if (fs::is_directory(from)) {
    fs::create_directory(to, from);
    for (const auto& entry : fs::directory_iterator(from)) copy_durably(entry, to / entry.path().filename());
  } else if (fs::is_regular_file(from) && !is_being_written(from)) {
    fs::copy_file(from, to);
  } else {
    throw std::system_error(EXDEV, std::generic_category());
  }
  fs::last_write_time(to, fs::last_write_time(from));
  const UniqueFd copy(::open(to.c_str(), O_RDONLY | O_CLOEXEC));
  if (::fsync(copy.get()) != 0) throw std::system_error(errno, std::generic_category());
}

}  // namespace

int rename_by_copy(const fs::path& from, const fs::path& to, unsigned flags) {
  const auto rename = [&](const fs::path& source) {
    return ::renameat2(AT_FDCWD, source.c_str(), AT_FDCWD, to.c_str(), flags) == 0 ? 0 : errno;
  };
  int error = rename(from);
  if (error != EXDEV || (flags & ~RENAME_NOREPLACE) != 0) return error;
  if (!fs::exists(fs::symlink_status(from))) return ENOENT;
  const fs::path copy =
      (to.has_filename() ? to : to.parent_path()).parent_path() / formatted(".stoker-{:016x}", random_u64());
  try {
    copy_durably(from, copy);
    error = rename(copy);
  } catch (const std::system_error& failure) {
    error = failure.code().value();
  }
  std::error_code left_behind;
  fs::remove_all(error == 0 ? from : copy, left_behind);
  return error;
}

}  // namespace stoker
