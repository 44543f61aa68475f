#include "worker/api/thinking.h"

#include <utility>

#include "worker/api/markers.h"
#include "worker/api/stop_strings.h"

namespace stoker {

Thinking thinking_after(std::string_view template_source, const MarkedText& prompt) {
  const size_t end = prompt.view().find_last_not_of(kWhiteSpace) + 1;
  const auto template_ends_with = [&](std::string_view tag) {
    return prompt.view().substr(0, end).ends_with(tag) && !prompt.any_marked(end - tag.size(), end);
  };
  if (template_ends_with(kThinkOpening)) return Thinking::kAlways;
  if (template_ends_with(kThinkClosing)) return Thinking::kNever;
  return template_source.find(kThinkClosing) == std::string_view::npos ? Thinking::kNever : Thinking::kIfOpened;
}

ThinkingFilter::ThinkingFilter(Thinking thinking) {
  if (thinking == Thinking::kIfOpened) place_ = Place::kStart;
  if (thinking == Thinking::kAlways) place_ = Place::kBeforeThoughts;
}

std::string ThinkingFilter::push(std::string_view text, std::string& thoughts) {
  held_ += text;
  if (place_ == Place::kStart) find_opening_tag();
  if (place_ == Place::kBeforeThoughts) skip_line_breaks(Place::kInThoughts);
  if (place_ == Place::kInThoughts) find_closing_tag(thoughts);
  if (place_ == Place::kBeforeAnswer) skip_line_breaks(Place::kInAnswer);
  return place_ == Place::kInAnswer ? std::exchange(held_, {}) : "";
}

std::string ThinkingFilter::flush(std::string& thoughts) {
  if (is_thinking()) thoughts += std::exchange(held_, {});
  return std::exchange(held_, {});
}

void ThinkingFilter::find_opening_tag() {
  const size_t first = held_.find_first_not_of(kWhiteSpace);
  if (first == std::string::npos) return;
  const std::string_view rest = std::string_view(held_).substr(first);
  if (rest.starts_with(kThinkOpening)) {
    held_.erase(0, first + kThinkOpening.size());
    place_ = Place::kBeforeThoughts;
  } else if (!kThinkOpening.starts_with(rest)) {
    place_ = Place::kInAnswer;
  }
}

void ThinkingFilter::find_closing_tag(std::string& thoughts) {
  const auto [bytes, tag_end] = text_before_marker(held_, kThinkClosing, "\n");
  thoughts.append(held_, 0, bytes);
  held_.erase(0, tag_end.value_or(bytes));
  if (tag_end) place_ = Place::kBeforeAnswer;
}

void ThinkingFilter::skip_line_breaks(Place next) {
  held_.erase(0, held_.find_first_not_of('\n'));
  if (!held_.empty()) place_ = next;
}

}  // namespace stoker
