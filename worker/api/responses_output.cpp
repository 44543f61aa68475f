#include "worker/api/responses_output.h"

#include <functional>
#include <utility>

#include "base/format.h"

namespace stoker {

struct ResponsesOutput::TextKind {
  std::string_view item_type;
  std::string_view id_prefix;
  std::string_view part_type;
  const char* item_members;
  const char* part_members;
};

const ResponsesOutput::TextKind ResponsesOutput::kThoughts{"reasoning", "rs", "reasoning_text", R"("summary":[])", ""};
const ResponsesOutput::TextKind ResponsesOutput::kMessage{"message", "msg", "output_text", R"("role":"assistant")",
                                                          R"("annotations":[],"logprobs":[])"};

std::string ResponsesOutput::add(const Choice& choice, const Usage& usage) {
  if (!choice.has_sent()) {
    for (const char* type : {"created", "in_progress"})
      emit(type, JsonObject().add("response", response("in_progress", "null")));
  }
  const AnswerPart& part = choice.unsent().part;
  add_text(kThoughts, part.thoughts);
  add_text(kMessage, part.content);
  for (const ToolCall& call : part.calls) add_call(call);
  if (choice.finished()) finish(choice, usage);
  return std::exchange(bytes_, {});
}

void ResponsesOutput::add_text(const TextKind& kind, const std::string& text) {
  if (text.empty()) return;
  if (open_ != &kind) open_text(kind);
  text_ += text;
  emit(formatted("{}.delta", kind.part_type), at_text().add("delta", json_string(text)).add("logprobs", "[]"));
}

void ResponsesOutput::open_text(const TextKind& kind) {
  close_text("completed");
  open_ = &kind;
  emit_item("added", text_item("in_progress", ""));
  emit("content_part.added", at_text().add("part", text_part()));
}

void ResponsesOutput::close_text(std::string_view status) {
  if (open_ == nullptr) return;
  const std::string part = text_part();
  std::string item = text_item(status, part);
  emit(formatted("{}.done", open_->part_type), at_text().add("text", json_string(text_)).add("logprobs", "[]"));
  emit("content_part.done", at_text().add("part", part));
  emit_item("done", item);
  items_.push_back(std::move(item));
  open_ = nullptr;
  text_.clear();
}

void ResponsesOutput::add_call(const ToolCall& call) {
  close_text("completed");
  const std::string name = json_string(call.name);
  const std::string arguments = json_string(call.arguments);
  JsonObject item;
  item.add("id", item_id("fc"))
      .add("type", R"("function_call")")
      .add("call_id", json_call_id(plan_, 0, call))
      .add("name", name);
  emit_item("added", JsonObject(item).add("arguments", R"("")").add("status", R"("in_progress")").text());
  emit("function_call_arguments.delta", at_item("fc").add("delta", arguments));
  emit("function_call_arguments.done", at_item("fc").add("name", name).add("arguments", arguments));
  emit_item("done", item.add("arguments", arguments).add("status", R"("completed")").text());
  items_.push_back(item.text());
}

void ResponsesOutput::finish(const Choice& choice, const Usage& usage) {
  const std::string_view status = choice.finish_reason() == FinishReason::kLength ? "incomplete" : "completed";
  if (items_.empty() && open_ == nullptr) open_text(kMessage);
  close_text(status);
  const std::string counts =
      JsonObject()
          .add("input_tokens", usage.prompt_tokens)
          .add("input_tokens_details",
               JsonObject().add("cached_tokens", usage.cached_tokens).add("cache_write_tokens", 0).text())
          .add("output_tokens", usage.completion_tokens)
          .add("output_tokens_details", JsonObject().add("reasoning_tokens", choice.thinking_tokens()).text())
          .add("total_tokens", usage.prompt_tokens + usage.completion_tokens)
          .text();
  if (plan_.streamed) {
    emit(status, JsonObject().add("response", response(status, counts)));
  } else {
    bytes_ = response(status, counts);
  }
}

std::string ResponsesOutput::item_id(std::string_view prefix) const {
  return formatted(R"("{}_{:016x}{:04x}")", prefix, plan_.nonce, items_.size());
}

std::string ResponsesOutput::text_part() const {
  return JsonObject(open_->part_members)
      .add("type", json_string(open_->part_type))
      .add("text", json_string(text_))
      .text();
}

std::string ResponsesOutput::text_item(std::string_view status, const std::string& part) const {
  return JsonObject(open_->item_members)
      .add("id", item_id(open_->id_prefix))
      .add("type", json_string(open_->item_type))
      .add("status", json_string(status))
      .add("content", '[' + part + ']')
      .text();
}

JsonObject ResponsesOutput::at_item(std::string_view prefix) const {
  return JsonObject().add("item_id", item_id(prefix)).add("output_index", items_.size());
}

JsonObject ResponsesOutput::at_text() const { return at_item(open_->id_prefix).add("content_index", 0); }

std::string ResponsesOutput::response(std::string_view status, const std::string& usage) const {
  return JsonObject(plan_.settings)
      .add("id", formatted(R"("resp_{:016x}")", plan_.nonce))
      .add("object", R"("response")")
      .add("created_at", plan_.created)
      .add("model", json_string(plan_.model))
      .add("status", json_string(status))
      .add("error", "null")
      .add("incomplete_details", status == "incomplete" ? R"({"reason":"max_output_tokens"})" : "null")
      .add("output", json_array(items_, std::identity()))
      .add("usage", usage)
      .text();
}

void ResponsesOutput::emit(std::string_view type, JsonObject event) {
  if (!plan_.streamed) return;
  event.add("type", formatted(R"("response.{}")", type)).add("sequence_number", events_++);
  bytes_ += formatted("event: response.{}\ndata: {}\n\n", type, event.text());
}

void ResponsesOutput::emit_item(std::string_view type, const std::string& item) {
  emit(formatted("output_item.{}", type), JsonObject().add("output_index", items_.size()).add("item", item));
}

}  // namespace stoker
