#pragma once

#include <string>
#include <string_view>

#include "worker/api/plan.h"
#include "worker/text/marked_text.h"

namespace stoker {

// How the answer to a rendered chat may begin.
Thinking thinking_after(std::string_view template_source, const MarkedText& prompt);

// Takes the thoughts off the front of a growing answer. The tags and the line breaks beside them are dropped.
class ThinkingFilter {
 public:
  explicit ThinkingFilter(Thinking thinking);

  // Both append to `thoughts`, and return the text that is known to come after them.
  std::string push(std::string_view text, std::string& thoughts);
  std::string flush(std::string& thoughts);

  bool is_thinking() const { return place_ == Place::kBeforeThoughts || place_ == Place::kInThoughts; }

 private:
  enum class Place : uint8_t { kStart, kBeforeThoughts, kInThoughts, kBeforeAnswer, kInAnswer };

  void find_opening_tag();
  void find_closing_tag(std::string& thoughts);
  void skip_line_breaks(Place next);

  Place place_ = Place::kInAnswer;
  std::string held_;
};

}  // namespace stoker
