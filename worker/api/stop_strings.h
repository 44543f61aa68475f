#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace stoker {

// How many bytes at the end of `text` could be the beginning of `marker`.
size_t unfinished_marker_bytes(std::string_view text, std::string_view marker);

struct TextBeforeMarker {
  size_t bytes = 0;  // certain to be neither part of the marker nor the padding in front of it
  std::optional<size_t> marker_end;
};

// Seeks the first `marker` in a text that may grow. `padding` lists the characters that belong to a marker they
// precede.
TextBeforeMarker text_before_marker(std::string_view text, std::string_view marker, std::string_view padding);

// Passes a growing text on up to its first stop string, holding back what may be the beginning of one. The strings
// are not empty, and must outlive it.
class StopFilter {
 public:
  explicit StopFilter(std::span<const std::string> stop_strings) : stop_strings_(stop_strings) {}

  // The text that is now known to come before any stop string.
  std::string push(std::string_view text);
  // What is held back, once the text has ended.
  std::string flush();

  bool stopped() const { return stopped_; }

 private:
  std::span<const std::string> stop_strings_;
  std::string held_;
  bool stopped_ = false;
};

}  // namespace stoker
