#include "worker/api/conversation.h"

#include <algorithm>

#include "worker/api/answer_grammar.h"
#include "worker/api/thinking.h"

namespace stoker {
namespace {

constexpr size_t kMaxTools = 512;

void expect_function_type(const Field& owner) {
  const Field type = owner["type"];
  if (type && type.text() != "function") type.refuse(R"(must be "function")", "unsupported_value");
}

// The API carries arguments as JSON text, and templates want the object. Clients also send back arguments that were cut
// off. Those go to the template as text, except to one that can only list an object's members.
Json read_arguments(const Field& arguments, ToolFormat format, int max_json_depth) {
  if (arguments.json().is_object()) return arguments.json();
  if (!arguments || arguments.text().empty()) return Json::object();
  Json unreadable = format == ToolFormat::kXml ? Json::object() : arguments.json();
  try {
    Json object = parse_json(arguments.text(), "it", max_json_depth);
    return object.is_object() ? object : unreadable;
  } catch (const Error&) {
    return unreadable;
  }
}

Json tool_for_template(const Field& flat) {
  Json function = flat.json();
  function.erase("type");
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json template_variables(const Field& given, const Conversation& conversation) {
  for (const char* key : {"messages", "tools"}) {
    if (given[key]) given[key].refuse("would replace the request's own");
  }
  Json variables = given.json();
  if (!conversation.adds_generation_prompt) variables.emplace("add_generation_prompt", false);
  if (const std::optional<Field>& effort = conversation.effort; effort && *effort) {
    variables.emplace("reasoning_effort", effort->text());
    if (effort->text() == "none") variables.emplace("enable_thinking", false);
  }
  return variables;
}

}  // namespace

std::string read_content(const Field& content) {
  if (content.is_text()) return content.text();
  if (!content.is_list()) content.refuse("must be a string or a list of text parts", "invalid_type");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) {
    const Field part = content.item(i);
    const std::string& type = part["type"].text();
    if (type != "text" && !type.ends_with("_text") && type != "refusal") {
      part["type"].refuse("must be a kind of text: this model reads nothing else", "unsupported_value");
    }
    if (i > 0) text += '\n';
    text += part[type == "refusal" ? "refusal" : "text"].text();
  }
  return text;
}

std::string read_role(const Field& role) {
  const std::string& name = role.text();
  if (name == "developer") return "system";
  if (name != "system" && name != "user" && name != "assistant" && name != "tool") {
    role.refuse(R"(must be "system", "developer", "user", "assistant" or "tool")");
  }
  return name;
}

Json read_earlier_call(const Field& id, const Field& function, ToolFormat format, int max_json_depth) {
  Json call;
  if (id) call["id"] = id.text();
  call["type"] = "function";
  call["function"]["name"] = function["name"].text();
  call["function"]["arguments"] = read_arguments(function["arguments"], format, max_json_depth);
  return call;
}

void read_tools(const Field& body, Details details, Conversation& conversation) {
  const auto function_of = [details](const Field& owner) {
    expect_function_type(owner);
    return details == Details::kNested ? owner["function"] : owner;
  };
  const Field tools = body["tools"];
  const Field choice = body["tool_choice"];
  const std::string mode = choice.is_text() ? choice.text() : choice ? "required" : "auto";
  if (mode != "auto" && mode != "none" && mode != "required")
    choice.refuse(R"(must be "auto", "none", "required" or a function)");
  if (tools.size() > kMaxTools) tools.refuse(formatted("has {} entries, and the limit is {}", tools.size(), kMaxTools));

  for (size_t i = 0; i < tools.size(); ++i) {
    const Field function = function_of(tools.item(i));
    if (function["name"].text().empty()) function["name"].refuse("must not be empty");
    if (mode == "none") continue;
    conversation.functions.push_back(function);
    conversation.tools.push_back(details == Details::kNested ? tools.item(i).json() : tool_for_template(function));
  }

  conversation.must_call = mode == "required";
  if (conversation.must_call && tools.size() == 0) choice.refuse("asks for a call, but there are no 'tools'");
  if (!choice || choice.is_text()) return;
  const Field& name = conversation.forced.emplace(function_of(choice)["name"]);
  const auto is_named = [&name](const Field& function) { return function["name"].text() == name.text(); };
  if (std::ranges::none_of(conversation.functions, is_named)) name.refuse("is not among the 'tools'");
}

std::optional<JsonFormat> read_format(const Field& format, Details details) {
  if (!format || format["type"].text() == "text") return std::nullopt;
  const std::string& type = format["type"].text();
  const Field inner = details == Details::kNested ? format["json_schema"] : format;
  if (type == "json_object") return JsonFormat{format, format["schema"]};
  if (type != "json_schema")
    format["type"].refuse(R"(must be "text", "json_object" or "json_schema")", "unsupported_value");
  if (!inner["schema"]) inner["schema"].refuse("is required, and must be an object", "missing_required_parameter");
  return JsonFormat{format, inner["schema"], inner["strict"].flag_or(true)};
}

MarkedText render_conversation(const ServedModel& model, const Conversation& conversation, const Field& body,
                               const Field& source, Plan& plan) {
  if (!conversation.functions.empty()) {
    plan.tool_format = model.tool_format;
    if (plan.tool_format == ToolFormat::kNone) {
      body["tools"].refuse(
          "is not supported by this model: its chat template defines no tool calls in a format that can be read",
          "unsupported_parameter");
    }
  }
  const Json variables = template_variables(body["chat_template_kwargs"], conversation);
  MarkedText prompt;
  try {
    prompt = model.chat_template.render(conversation.messages, conversation.tools, variables);
  } catch (const Error& error) {
    throw RequestError(error.what(), source.path(), "invalid_value");
  }
  plan.thinking = thinking_after(model.chat_template.source(), prompt);
  plan_answer(model, conversation, body, plan);
  return prompt;
}

}  // namespace stoker
