#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "worker/api/choice.h"
#include "worker/api/json_text.h"
#include "worker/api/shapes.h"

namespace stoker {

// Writes the body of /v1/responses: its items, and if it is streamed the numbered events that build them. The plan must
// outlive it.
class ResponsesOutput {
 public:
  explicit ResponsesOutput(const Plan& plan) : plan_(plan) {}

  // Takes what the one choice has not yet sent, after each of its tokens. Returns the bytes for the client.
  std::string add(const Choice& choice, const Usage& usage);

 private:
  // An item that holds text: thoughts or a message.
  struct TextKind;
  static const TextKind kThoughts;
  static const TextKind kMessage;

  void add_text(const TextKind& kind, const std::string& text);
  void open_text(const TextKind& kind);
  void close_text(std::string_view status);
  void add_call(const ToolCall& call);
  void finish(const Choice& choice, const Usage& usage);

  std::string item_id(std::string_view prefix) const;
  std::string text_part() const;
  std::string text_item(std::string_view status, const std::string& part) const;
  JsonObject at_item(std::string_view prefix) const;
  JsonObject at_text() const;
  std::string response(std::string_view status, const std::string& usage) const;
  void emit(std::string_view type, JsonObject event);
  void emit_item(std::string_view type, const std::string& item);

  const Plan& plan_;
  std::vector<std::string> items_;  // the JSON of those that are done
  const TextKind* open_ = nullptr;  // the kind of the item that follows them, if there is one
  std::string text_;                // of that item
  int64_t events_ = 0;
  std::string bytes_;
};

}  // namespace stoker
