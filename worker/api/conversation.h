#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "worker/api/field.h"
#include "worker/api/plan.h"
#include "worker/api/served_model.h"

// What /v1/chat/completions and /v1/responses both ask for, in shapes of their own. The request's JSON must outlive all
// of it, and every failure is a RequestError.

namespace stoker {

// An answer that must be JSON.
struct JsonFormat {
  Field source;
  Field schema;  // empty for any object
  bool strict = true;
};

struct Conversation {
  Json messages;                 // as templates expect them
  Json tools;                    // likewise
  std::vector<Field> functions;  // for each tool, the object that has its name, parameters and `strict`
  bool must_call = false;
  std::optional<Field> forced;  // the name of the one tool that must be called
  std::optional<JsonFormat> format;
  std::optional<Field> effort;  // how hard to think
  bool adds_generation_prompt = true;
};

// A string, or the text of a list of parts.
std::string read_content(const Field& content);
std::string read_role(const Field& role);
// `function` has the name and the arguments.
Json read_earlier_call(const Field& id, const Field& function, ToolFormat format, int max_json_depth);

// Chats put the details of a tool, a choice of tool or a format into a member that is named after its type. Responses
// do not.
enum class Details : uint8_t { kNested, kFlat };

// Reads `tools` and `tool_choice`.
void read_tools(const Field& body, Details details, Conversation& conversation);
std::optional<JsonFormat> read_format(const Field& format, Details details);

// Renders the conversation, and tells the plan how to read and to constrain the answer. `source` holds the messages.
MarkedText render_conversation(const ServedModel& model, const Conversation& conversation, const Field& body,
                               const Field& source, Plan& plan);

}  // namespace stoker
