#include "supervisor/records/event_log.h"

#include <fstream>

#include "base/json.h"

namespace stoker {

EventLog::EventLog(const fs::path& path) : file_(path) {
  std::ifstream earlier(path);
  if (earlier.seekg(-1, std::ios::end) && earlier.get() != '\n') file_.append("");
}

void EventLog::record(const std::string& worker, std::string_view event, std::optional<LogLevel> level,
                      const std::string& message, const Json& details) {
  if (level) log_line(*level, formatted("{}: {}", worker, message));
  Json line{{"time", format_time(WallClock::now())}, {"worker", worker}, {"event", event}, {"message", message}};
  line.update(details);
  file_.append(to_text(line));
  file_.sync();
}

void EventLog::record(const std::string& worker, std::string_view event, LogLevel level, const std::string& message) {
  record(worker, event, level, message, Json::object());
}

}  // namespace stoker
