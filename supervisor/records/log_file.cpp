#include "supervisor/records/log_file.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/background.h"
#include "base/error.h"
#include "base/log.h"

namespace stoker {

void LogFile::create() const { const UniqueFd file(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600)); }

void LogFile::append(std::string_view line) {
  try {
    write(line);
    failing_ = false;
  } catch (const Error& error) {
    if (!std::exchange(failing_, true)) log_warning("{}; its lines are lost until it can be written", error.what());
  }
}

void LogFile::sync() const {
  if (file_) clean_up_in_background([file = file_] { ::fdatasync(file->get()); });
}

void LogFile::write(std::string_view line) {
  if (file_ && size_of(file_->get()) >= max_bytes_) {
    file_.reset();
    if (::rename(path_.c_str(), previous(path_).c_str()) != 0) fail_errno("cannot rotate {}", path_.string());
  }
  if (!file_) file_ = std::make_shared<UniqueFd>(open_file(path_, O_WRONLY | O_CREAT | O_APPEND));
  // A failed write may have left half a line.
  write_all(file_->get(), formatted("{}{}\n", failing_ ? "\n" : "", line), path_.string());
}

}  // namespace stoker
