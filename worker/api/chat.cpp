#include "worker/api/chat.h"

namespace stoker {
namespace {

// Clients send messages back with whatever another server or their own library added to them, so an unknown member is
// ignored. Templates test whether a member is there, so nulls and empty lists of calls are left out.
Json read_message(const Field& message, ToolFormat format, int max_json_depth) {
  for (const char* key : {"audio", "function_call"}) message[key].allow_only("null");
  for (const char* key : {"prefix", "partial"}) message[key].allow_only("false");  // these ask to continue the message

  const std::string role = read_role(message["role"]);
  const Field content = message["content"];
  Json result;
  result["role"] = role;
  result["content"] = !content && role == "assistant" ? "" : read_content(content);
  if (message["reasoning"].is_text()) result["reasoning_content"] = message["reasoning"].text();
  for (const char* key : {"name", "tool_call_id", "reasoning_content"}) {
    if (const Field member = message[key]) result[key] = member.text();
  }
  const Field calls = message["tool_calls"];
  for (size_t i = 0; i < calls.size(); ++i) {
    result["tool_calls"].push_back(
        read_earlier_call(calls.item(i)["id"], calls.item(i)["function"], format, max_json_depth));
  }
  return result;
}

}  // namespace

Conversation read_chat(const Field& body, ToolFormat format, int max_json_depth) {
  const Field messages = body["messages"];
  if (messages.size() == 0) messages.refuse("must be a list of at least one message");
  Conversation chat{.format = read_format(body["response_format"], Details::kNested),
                    .effort = body["reasoning_effort"] ? body["reasoning_effort"] : body["reasoning"]["effort"]};
  for (size_t i = 0; i < messages.size(); ++i)
    chat.messages.push_back(read_message(messages.item(i), format, max_json_depth));
  read_tools(body, Details::kNested, chat);
  return chat;
}

}  // namespace stoker
