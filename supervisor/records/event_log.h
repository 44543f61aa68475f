#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "base/log.h"
#include "supervisor/records/log_file.h"

namespace stoker {

// The durable record of what happened to the workers: one JSON object a line.
class EventLog {
 public:
  // If a power cut or a full disk has left half a line at the end of the file, that line is ended.
  explicit EventLog(const fs::path& path);

  // Writes "time", "worker", "event" and "message", then the members of `details`. With a level, the message is
  // logged too.
  void record(const std::string& worker, std::string_view event, std::optional<LogLevel> level,
              const std::string& message, const Json& details);
  void record(const std::string& worker, std::string_view event, LogLevel level, const std::string& message);

 private:
  LogFile file_;
};

}  // namespace stoker
