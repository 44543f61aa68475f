#include "supervisor/http/event_stream.h"

#include <algorithm>

#include "base/units.h"

namespace stoker {
namespace {

constexpr size_t kLongestHeldLine = 256 * kKiB;

size_t start_of_last_line(std::string_view text) { return text.rfind('\n') + 1; }

bool may_be_field(std::string_view line, std::string_view name) {
  return line.starts_with(name) || name.starts_with(line);
}

// The start of the last line if that is an unfinished field, or of the `event:` line that awaits this data.
size_t start_of_unfinished(std::string_view text) {
  const size_t last = start_of_last_line(text);
  const std::string_view line = text.substr(last);
  if (line.size() > kLongestHeldLine || !(may_be_field(line, "data:") || may_be_field(line, "event:"))) {
    return text.size();
  }
  if (last == 0) return 0;
  const size_t before = start_of_last_line(text.substr(0, last - 1));
  return text.substr(before).starts_with("event:") ? before : last;
}

}  // namespace

void EventStreamBuffer::filter(std::string& piece) {
  piece.insert(0, held_);
  const bool in_mid_line = !last_sent_.ends_with('\n') && piece.find('\n') == std::string::npos;
  const size_t sent = in_mid_line ? piece.size() : start_of_unfinished(piece);
  held_ = piece.substr(sent);
  piece.resize(sent);
  last_sent_.append(piece, sent - std::min<size_t>(sent, 3));
  last_sent_.erase(0, last_sent_.size() - std::min<size_t>(last_sent_.size(), 3));
}

std::string_view EventStreamBuffer::separator() const {
  if (last_sent_.ends_with("\n\n") || last_sent_ == "\n\r\n") return "";
  return last_sent_.ends_with('\n') ? "\n" : "\n\n";
}

}  // namespace stoker
