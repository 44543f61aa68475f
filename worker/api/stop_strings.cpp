#include "worker/api/stop_strings.h"

#include <algorithm>
#include <utility>

namespace stoker {

size_t unfinished_marker_bytes(std::string_view text, std::string_view marker) {
  size_t bytes = std::min(text.size(), marker.size() - 1);
  while (!text.ends_with(marker.substr(0, bytes))) --bytes;
  return bytes;
}

TextBeforeMarker text_before_marker(std::string_view text, std::string_view marker, std::string_view padding) {
  const size_t at = text.find(marker);
  const bool found = at != std::string_view::npos;
  const size_t doubt_at = found ? at : text.size() - unfinished_marker_bytes(text, marker);
  return {text.substr(0, doubt_at).find_last_not_of(padding) + 1,
          found ? std::optional(at + marker.size()) : std::nullopt};
}

std::string StopFilter::push(std::string_view text) {
  if (stopped_) return {};
  held_ += text;
  size_t stop_at = std::string::npos;
  size_t doubtful = 0;
  for (const std::string& stop : stop_strings_) {
    stop_at = std::min(stop_at, held_.find(stop));
    doubtful = std::max(doubtful, unfinished_marker_bytes(held_, stop));
  }
  stopped_ = stop_at != std::string::npos;
  std::string passed = held_.substr(0, stopped_ ? stop_at : held_.size() - doubtful);
  held_.erase(0, stopped_ ? held_.size() : passed.size());
  return passed;
}

std::string StopFilter::flush() { return std::exchange(held_, {}); }

}  // namespace stoker
