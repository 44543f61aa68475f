#include "worker/api/responses_input.h"

#include "worker/api/json_text.h"

namespace stoker {
namespace {

// A response lists its thoughts, its text and each of its calls as items in that order. A template wants one message.
Json& assistant_message(Json& messages, bool joins_text) {
  const bool joins = !messages.empty() && messages.back()["role"] == "assistant" &&
                     (joins_text || (messages.back()["content"].get_ref<std::string&>().empty() &&
                                     !messages.back().contains("tool_calls")));
  if (!joins) messages.push_back({{"role", "assistant"}, {"content", ""}});
  return messages.back();
}

void add_item(const Field& item, ToolFormat format, int max_json_depth, Json& messages) {
  const std::string type = item["type"] ? item["type"].text() : "message";
  if (type == "message") {
    const std::string role = read_role(item["role"]);
    if (role != "assistant") messages.push_back({{"role", role}});
    (role == "assistant" ? assistant_message(messages, false) : messages.back())["content"] =
        read_content(item["content"]);
  } else if (type == "reasoning") {
    if (item["content"]) assistant_message(messages, false)["reasoning_content"] = read_content(item["content"]);
  } else if (type == "function_call") {
    assistant_message(messages, true)["tool_calls"].push_back(
        read_earlier_call(item["call_id"], item, format, max_json_depth));
  } else if (type == "function_call_output") {
    const std::string& id = item["call_id"].text();
    const std::string output = read_content(item["output"]);
    messages.push_back({{"role", "tool"}, {"content", output}, {"tool_call_id", id}});
  } else {
    item["type"].refuse(R"(must be "message", "reasoning", "function_call" or "function_call_output")",
                        "unsupported_value");
  }
}

void refuse_stored_state(const Field& body) {
  for (const char* key : {"previous_response_id", "conversation", "prompt"}) {
    if (body[key])
      body[key].refuse("is not supported, as nothing is stored; send the whole conversation as 'input'",
                       "unsupported_parameter");
  }
  const Field include = body["include"];
  for (size_t i = 0; i < include.size(); ++i) include.item(i).allow_only(R"("reasoning.encrypted_content")");
}

}  // namespace

Conversation read_responses_input(const Field& body, ToolFormat format, int max_json_depth) {
  refuse_stored_state(body);
  Conversation conversation{.format = read_format(body["text"]["format"], Details::kFlat),
                            .effort = body["reasoning"]["effort"]};
  Json& messages = conversation.messages;
  if (body["instructions"]) {
    const std::string instructions = read_content(body["instructions"]);
    messages.push_back({{"role", "system"}, {"content", instructions}});
  }
  const Field input = body["input"];
  if (input.is_text()) {
    messages.push_back({{"role", "user"}, {"content", input.json()}});
  } else {
    if (input.size() == 0) input.refuse("must be a string or a list of at least one item");
    for (size_t i = 0; i < input.size(); ++i) add_item(input.item(i), format, max_json_depth, messages);
  }
  read_tools(body, Details::kFlat, conversation);
  return conversation;
}

std::string responses_settings(const Field& body, const Plan& plan) {
  JsonObject settings;
  const auto repeat = [&](const char* key, const std::string& fallback) {
    settings.add(key, body[key] ? body[key].json().dump(-1, ' ', /*ensure_ascii=*/true) : fallback);
  };
  repeat("instructions", "null");
  repeat("max_output_tokens", "null");
  repeat("metadata", "{}");
  repeat("parallel_tool_calls", "true");
  repeat("reasoning", "null");
  repeat("temperature", formatted("{}", plan.sampling.temperature));
  repeat("text", R"({"format":{"type":"text"}})");
  repeat("tool_choice", R"("auto")");
  repeat("tools", "[]");
  repeat("top_p", formatted("{}", plan.sampling.top_p));
  return settings.add("store", "false").members();
}

}  // namespace stoker
