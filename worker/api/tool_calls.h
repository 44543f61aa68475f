#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/api/call_syntax.h"
#include "worker/api/plan.h"
#include "worker/api/written_json.h"

namespace stoker {

// A stretch of an answer.
struct AnswerPart {
  std::string thoughts;
  std::string content;
  std::vector<ToolCall> calls;

  bool empty() const { return thoughts.empty() && content.empty() && calls.empty(); }
};

// Splits a growing answer into content and tool calls. A call is held back until it is whole. One that turns out
// malformed becomes content, so nothing is lost but the white space around calls. The plan must outlive it.
class ToolCallScanner {
 public:
  explicit ToolCallScanner(const Plan& plan) : plan_(plan), format_(plan.tool_format) {}

  // Both append to `part` what has become certain.
  void push(std::string_view text, AnswerPart& part);
  void flush(AnswerPart& part);

  // Whether the one call that the request allows has been found. Later text is dropped.
  bool is_full() const { return plan_.single_tool_call && calls_ > 0; }
  size_t calls() const { return calls_; }

 private:
  bool find_opening_tag(AnswerPart& part);
  bool find_closing_tag(AnswerPart& part);
  bool take_tagged_call(size_t end, AnswerPart& part);
  void scan_bare(AnswerPart& part);
  void take_bare_calls(AnswerPart& part);
  void add_call(ToolCall call, AnswerPart& part);
  void release(size_t bytes, AnswerPart& part);

  const Plan& plan_;
  ToolFormat format_;
  std::string held_;
  std::optional<size_t> call_at_;  // in held_: where the inside of an unfinished tagged call begins
  size_t scanned_ = 0;             // in held_: the call has no closing tag that ends before this
  JsonPlace place_;                // at scanned_
  size_t calls_ = 0;
};

}  // namespace stoker
