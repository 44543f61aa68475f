#include "base/log.h"

#include <array>
#include <atomic>
#include <ctime>

#include "base/json.h"
#include "base/log_writer.h"
#include "base/text.h"

namespace stoker {
namespace {

std::atomic<LogStyle> log_style{LogStyle::kText};

std::string render(LogLevel level, std::string_view message) {
  constexpr std::array<std::string_view, 3> kNames{"info", "warning", "error"};
  const std::string_view name = kNames.at(static_cast<size_t>(level));
  const std::string time = format_time(WallClock::now());
  if (log_style == LogStyle::kJson) return to_text(Json{{"time", time}, {"level", name}, {"message", message}});
  const std::string line = level == LogLevel::kInfo ? one_line(message) : formatted("{}: {}", name, one_line(message));
  return log_style == LogStyle::kBare ? line : time + " " + line;
}

}  // namespace

void set_log_style(LogStyle style) { log_style = style; }

void log_line(LogLevel level, std::string_view message) { write_to_log(render(level, message) + "\n"); }

std::string format_time(WallClock::time_point time) {
  const std::time_t seconds = WallClock::to_time_t(time);
  const auto ms = std::chrono::duration_cast<std::chrono::milliseconds>(time.time_since_epoch()).count() % 1000;
  std::tm utc{};
  ::gmtime_r(&seconds, &utc);
  return formatted("{:04}-{:02}-{:02}T{:02}:{:02}:{:02}.{:03}Z", utc.tm_year + 1900, utc.tm_mon + 1, utc.tm_mday,
                   utc.tm_hour, utc.tm_min, utc.tm_sec, ms);
}

}  // namespace stoker
