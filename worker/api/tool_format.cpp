#include "worker/api/tool_format.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "worker/api/markers.h"
#include "worker/api/tool_calls.h"

namespace stoker {
namespace {

constexpr std::string_view kSampleName = "sample_tool";
constexpr std::string_view kSampleValue = "sample_value";
constexpr const char* kSampleTools = R"([{"type": "function", "function": {"name": "offered_tool", "description": "",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": ""}}}}}])";
constexpr const char* kSampleChat = R"([{"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "type": "function",
     "function": {"name": "sample_tool", "arguments": {"key": "sample_value"}}}]},
    {"role": "tool", "tool_call_id": "call00001", "content": "Done"}])";

ToolFormat format_by_markers(std::string_view source) {
  const auto has = [source](std::string_view text) { return source.find(text) != std::string_view::npos; };
  if (has(kCallOpening))
    return has(kFunctionOpening) && has(kParameterOpening) ? ToolFormat::kXml : ToolFormat::kTagged;
  return has("tool_calls") && has(R"("parameters": )") ? ToolFormat::kBare : ToolFormat::kNone;
}

// Other formats use the same markers around another syntax. A template that writes an earlier call shows its own.
bool writes_another_syntax(std::string_view chat, ToolFormat format) {
  const size_t value_at = chat.find(kSampleValue);
  const size_t name_at = chat.rfind(kSampleName, value_at);
  if (value_at == std::string_view::npos || name_at == std::string_view::npos) return false;
  if (format == ToolFormat::kBare) {
    const std::string_view before = chat.substr(0, name_at);
    const std::string_view keys = chat.substr(name_at, value_at - name_at);
    const bool name_is_a_member = before.substr(0, before.find_last_not_of(" \"'") + 1).ends_with(':');
    return !name_is_a_member || (keys.find("parameters") == keys.npos && keys.find("arguments") == keys.npos);
  }

  const Plan plan{.tool_format = format};
  AnswerPart part;
  ToolCallScanner(plan).push(chat.substr(std::min(chat.rfind(kCallOpening, value_at), chat.size())), part);
  return part.calls.empty() || part.calls[0].name != kSampleName;
}

}  // namespace

ToolFormat tool_format_of(const ChatTemplate& chat_template) {
  const ToolFormat format = format_by_markers(chat_template.source());
  if (format == ToolFormat::kNone) return format;
  try {
    const MarkedText chat =
        chat_template.render(parse_json(kSampleChat, "a chat"), parse_json(kSampleTools, "tools"), Json());
    return writes_another_syntax(chat.view(), format) ? ToolFormat::kNone : format;
  } catch (const Error&) {
    return format;  // a request that meets the same failure is told of it
  }
}

}  // namespace stoker
