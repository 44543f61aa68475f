#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "base/file.h"
#include "base/units.h"

namespace stoker {

// A file of lines that never grows without bound: when full it becomes NAME.1, in place of the one before. A line that
// cannot be written is dropped, with one warning for each spell, because a full disk must not stop the service.
class LogFile {
 public:
  explicit LogFile(fs::path path, uint64_t max_bytes = 16 * kMiB) : path_(std::move(path)), max_bytes_(max_bytes) {}

  static fs::path previous(const fs::path& path) { return path.string() + ".1"; }

  // Makes the file, empty, if it is not there and can be made.
  void create() const;
  void append(std::string_view line);
  // Makes what has been appended durable, in the background.
  void sync() const;

 private:
  void write(std::string_view line);

  fs::path path_;
  uint64_t max_bytes_;
  std::shared_ptr<UniqueFd> file_;  // shared with the threads that sync it
  bool failing_ = false;
};

}  // namespace stoker
