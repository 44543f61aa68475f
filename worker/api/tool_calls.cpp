#include "worker/api/tool_calls.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "worker/api/markers.h"
#include "worker/api/stop_strings.h"

namespace stoker {
namespace {

// The length of the JSON object that `text` begins with, or of all the text if the object does not end.
size_t object_bytes(std::string_view text) {
  JsonPlace place;
  size_t bytes = 0;
  while (bytes < text.size() && (bytes == 0 || place.depth() > 0)) place.step(text[bytes++]);
  return bytes;
}

}  // namespace

void ToolCallScanner::push(std::string_view text, AnswerPart& part) {
  held_ += text;
  switch (format_) {
    case ToolFormat::kNone:
      release(held_.size(), part);
      break;
    case ToolFormat::kBare:
      scan_bare(part);
      break;
    case ToolFormat::kTagged:
    case ToolFormat::kXml:
      for (bool found = true; found && !is_full();) found = call_at_ ? find_closing_tag(part) : find_opening_tag(part);
      break;
  }
}

void ToolCallScanner::flush(AnswerPart& part) {
  if (format_ == ToolFormat::kBare) take_bare_calls(part);
  // Models sometimes end their turn without the closing tag.
  if (call_at_ && take_tagged_call(held_.size(), part)) return;
  if (!is_full() && (calls_ == 0 || !trim(held_).empty())) release(held_.size(), part);
}

// White space is held back with what may be a tag, because it is no content if a call follows.
bool ToolCallScanner::find_opening_tag(AnswerPart& part) {
  const auto [content_bytes, tag_end] = text_before_marker(held_, kCallOpening, kWhiteSpace);
  release(content_bytes, part);
  if (!tag_end) return false;
  call_at_ = scanned_ = *tag_end - content_bytes;
  place_ = {};
  return true;
}

// A closing tag inside an argument is part of that argument.
bool ToolCallScanner::find_closing_tag(AnswerPart& part) {
  while (scanned_ < held_.size()) {
    place_.step(held_[scanned_++]);
    std::string_view inside = std::string_view(held_).substr(*call_at_, scanned_ - *call_at_);
    if (!inside.ends_with(kCallClosing)) continue;
    inside.remove_suffix(kCallClosing.size());
    if (format_ == ToolFormat::kXml ? !ends_xml_call(inside) : place_.in_string()) continue;

    if (take_tagged_call(scanned_ - kCallClosing.size(), part)) {
      held_.erase(0, scanned_);
    } else {
      release(scanned_, part);
    }
    call_at_.reset();
    return true;
  }
  return false;
}

bool ToolCallScanner::take_tagged_call(size_t end, AnswerPart& part) {
  const std::string_view inside = std::string_view(held_).substr(*call_at_, end - *call_at_);
  std::optional<ToolCall> call = format_ == ToolFormat::kXml ? read_xml_call(inside, plan_.tools)
                                                             : read_json_call(inside, /*needs_arguments=*/false);
  if (call) add_call(std::move(*call), part);
  return call.has_value();
}

// An answer that begins as an object is held to its end. Any other is all content.
void ToolCallScanner::scan_bare(AnswerPart& part) {
  const size_t first = held_.find_first_not_of(kWhiteSpace);
  if (first == std::string::npos || held_[first] == '{') return;
  format_ = ToolFormat::kNone;
  release(held_.size(), part);
}

// Without tags, a call differs from an answer that happens to be JSON only in that it has arguments, names one of the
// request's tools, and is followed by no prose.
void ToolCallScanner::take_bare_calls(AnswerPart& part) {
  std::string_view rest = held_;
  while (!is_full()) {
    const std::string_view text = trim(rest);
    const size_t bytes = object_bytes(text);
    const size_t next = std::min(text.find_first_not_of("; \t\r\n", bytes), text.size());
    std::optional<ToolCall> call = read_json_call(text.substr(0, bytes), /*needs_arguments=*/true);
    if (!call || std::ranges::count(plan_.tools, call->name, &ToolSignature::name) == 0) break;
    if (next < text.size() && text[next] != '{') break;
    add_call(std::move(*call), part);
    rest = text.substr(next);
  }
  held_ = std::string(rest);
}

void ToolCallScanner::add_call(ToolCall call, AnswerPart& part) {
  call.index = calls_++;
  part.calls.push_back(std::move(call));
}

void ToolCallScanner::release(size_t bytes, AnswerPart& part) {
  part.content.append(held_, 0, bytes);
  held_.erase(0, bytes);
}

}  // namespace stoker
