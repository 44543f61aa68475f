// Describes the answers that a request allows as one of XGrammar's structural tags.

#include "worker/api/answer_grammar.h"

#include <algorithm>

#include "worker/api/json_text.h"
#include "worker/api/markers.h"
#include "worker/api/schema.h"

namespace stoker {
namespace {

// With more between two pieces of JSON, small models fill their answers with white space.
constexpr int kMaxWhiteSpace = 1;

Json literal(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Json matching(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }
Json any_text() { return {{"type", "any_text"}}; }
Json optional_part(Json content) { return {{"type", "optional"}, {"content", std::move(content)}}; }
Json sequence(const std::vector<Json>& elements) { return {{"type", "sequence"}, {"elements", elements}}; }
Json either(const std::vector<Json>& elements) { return {{"type", "or"}, {"elements", elements}}; }

Json json_value(Json schema) {
  return {{"type", "json_schema"}, {"json_schema", std::move(schema)}, {"max_whitespace_cnt", kMaxWhiteSpace}};
}

// Free text inside it cannot hold `end`.
Json between(std::string_view begin, Json content, std::string_view end) {
  return {{"type", "tag"}, {"begin", begin}, {"content", std::move(content)}, {"end", end}};
}

const Json::object_t& properties_of(const Json& schema) {
  static const Json::object_t none;
  const auto found = schema.find("properties");
  return found != schema.end() && found->is_object() ? found->get_ref<const Json::object_t&>() : none;
}

// In the XML format strings stand without quotes. Only as JSON can they be held to a length, a pattern or a format.
bool is_unquoted(const TextValues& values, bool constrained) {
  return values.has_text() && (values.any_text || !values.limited_text || !constrained);
}

ToolSignature signature_of(const Field& function, ToolFormat format, bool constrained) {
  ToolSignature signature{.name = function["name"].text()};
  if (format != ToolFormat::kXml) return signature;
  const Json& schema = function["parameters"].json();
  for (const auto& [name, property] : properties_of(schema)) {
    const TextValues values = text_values_of(property, schema);
    if (!is_unquoted(values, constrained)) continue;
    signature.text_parameters.push_back(name);
    if (values.null) signature.nullable_parameters.push_back(name);
  }
  return signature;
}

Json xml_value(const Json& property, const Json& schema) {
  const TextValues values = text_values_of(property, schema);
  if (values.any_text) return {{"type", "any_text"}, {"excludes", Json::array({kParameterClosing})}};
  if (is_unquoted(values, /*constrained=*/true)) {
    std::vector<Json> words;
    words.reserve(values.words.size() + 1);
    for (const std::string& word : values.words) words.push_back(literal(word));
    if (values.null) words.push_back(literal("null"));
    return either(words);
  }
  Json standalone = property;
  for (const char* key : {"$defs", "definitions"}) {
    if (property.is_object() && schema.contains(key)) standalone[key] = schema[key];
  }
  return json_value(std::move(standalone));
}

Json xml_parameters(const Json& schema, const Field& source) {
  if (to_text(schema).find(R"("$ref":"#")") != std::string::npos || schema.contains("$ref") ||
      schema.contains("anyOf") || schema.contains("oneOf") || schema.contains("allOf")) {
    source.refuse("must list its properties itself, and not refer to itself, for this model", "unsupported_value");
  }
  const Json required = schema.value("required", Json::array());
  std::vector<Json> parameters = {literal("\n")};
  for (const auto& [name, property] : properties_of(schema)) {
    Json parameter = between(formatted("{}{}>\n", kParameterOpening, name), xml_value(property, schema),
                             formatted("\n{}\n", kParameterClosing));
    parameters.push_back(std::ranges::count(required, Json(name)) > 0 ? parameter : optional_part(parameter));
  }
  return sequence(parameters);
}

bool is_strict(const Field& function) { return function["strict"].flag_or(false); }

// A forced call follows its tool's schema as far as it can, even if the tool is not strict.
Json call_of(const Field& function, ToolFormat format, bool constrained) {
  const std::string& name = function["name"].text();
  const Field parameters = function["parameters"];
  Json schema = {{"type", "object"}};
  if (constrained) schema = parameters ? enforceable_schema(parameters, is_strict(function)) : Json::object();
  if (schema.empty()) schema = {{"type", "object"}, {"properties", Json::object()}};

  if (format == ToolFormat::kBare)
    return between(formatted(R"({{"name": {}, "parameters": )", json_string(name)), json_value(schema), "}");
  if (format == ToolFormat::kTagged) {
    return between(formatted("{}\n{{\"name\": {}, \"arguments\": ", kCallOpening, json_string(name)),
                   json_value(schema), formatted("}}\n{}", kCallClosing));
  }
  return between(formatted("{}\n{}{}>", kCallOpening, kFunctionOpening, name),
                 constrained ? xml_parameters(schema, parameters) : any_text(),
                 formatted("{}\n{}", kFunctionClosing, kCallClosing));
}

Json only_calls(const std::vector<Json>& calls, const Plan& plan) {
  return {{"type", "tags_with_separator"},
          {"tags", calls},
          {"separator", plan.tool_format == ToolFormat::kBare ? "; " : "\n"},
          {"at_least_one", true},
          {"stop_after_first", plan.single_tool_call}};
}

Json text_or_calls(const std::vector<Json>& calls, const Plan& plan) {
  if (plan.tool_format == ToolFormat::kBare) {
    return either({only_calls(calls, plan), sequence({matching(R"([ \t\r\n]*[^{ \t\r\n])"), any_text()})});
  }
  return {{"type", "triggered_tags"}, {"triggers", Json::array({kCallOpening})}, {"tags", calls}};
}

Json after_thoughts(Json answer, Thinking thinking) {
  if (thinking == Thinking::kNever) return answer;
  const bool opened = thinking == Thinking::kAlways;
  const Json thoughts =
      sequence({between(opened ? "" : kThinkOpening, any_text(), kThinkClosing), matching(R"(\n?\n?)")});
  return sequence({opened ? thoughts : optional_part(thoughts), std::move(answer)});
}

std::string grammar_source(Json format) { return to_text({{"type", "structural_tag"}, {"format", std::move(format)}}); }

void check_grammar(const ServedModel& model, const std::string& grammar, const Field& source, bool strict) {
  std::string unenforced;
  try {
    unenforced = model.grammars.compile(grammar).unenforced;
  } catch (const Error& error) {
    source.refuse(formatted("has a schema that cannot be used: {}", error.what()));
  }
  if (strict && !unenforced.empty()) {
    source.refuse(
        formatted("has a schema that cannot be enforced ({}); change it, or set 'strict' to false", unenforced),
        "unsupported_value");
  }
}

// Fills in the plan's tools, and returns how each call that the request allows is written, if `limited`.
std::vector<Json> plan_tools(const Conversation& conversation, bool limited, Plan& plan) {
  std::vector<Json> calls;
  for (const Field& function : conversation.functions) {
    if (conversation.forced && function["name"].text() != conversation.forced->text()) continue;
    const bool constrained = conversation.must_call || is_strict(function);
    plan.tools.push_back(signature_of(function, plan.tool_format, constrained));
    if (limited) calls.push_back(call_of(function, plan.tool_format, constrained));
  }
  return calls;
}

}  // namespace

void plan_answer(const ServedModel& model, const Conversation& conversation, const Field& body, Plan& plan) {
  const std::optional<JsonFormat>& format = conversation.format;
  const bool has_strict_tool = std::ranges::any_of(conversation.functions, is_strict);
  const bool limited = format || conversation.must_call || has_strict_tool;
  plan.single_tool_call |= conversation.forced.has_value();
  const std::vector<Json> calls = plan_tools(conversation, limited, plan);
  if (!limited) return;

  Json answer;
  if (conversation.must_call) {
    answer = only_calls(calls, plan);
  } else if (format) {
    answer = json_value(enforceable_schema(format->schema, format->strict));
    if (!calls.empty()) {
      check_grammar(model, grammar_source(answer), format->source, format->strict);
      answer = either({answer, only_calls(calls, plan)});
    }
  } else {
    answer = text_or_calls(calls, plan);
  }
  const Field source = calls.empty() ? format->source : body["tools"];
  if (model.eos_tokens.empty()) source.refuse("needs a model with an end-of-sequence token", "unsupported_parameter");
  plan.eos_tokens = model.eos_tokens;  // nothing else may follow a whole answer, whatever ignore_eos says
  plan.grammar = grammar_source(after_thoughts(std::move(answer), plan.thinking));
  check_grammar(model, plan.grammar, source, calls.empty() ? format->strict : has_strict_tool);
}

}  // namespace stoker
