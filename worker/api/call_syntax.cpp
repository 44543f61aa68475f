#include "worker/api/call_syntax.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "worker/api/json_text.h"
#include "worker/api/markers.h"
#include "worker/api/written_json.h"

namespace stoker {
namespace {

// The NAME of `<opening NAME>` at the start of `text`, which then follows the element's opening.
std::optional<std::string_view> take_element_name(std::string_view& text, std::string_view opening) {
  text = trim(text);
  const size_t end = text.find('>');
  if (!text.starts_with(opening) || end == std::string_view::npos) return std::nullopt;
  const std::string_view name = text.substr(opening.size(), end - opening.size());
  text.remove_prefix(end + 1);
  return name;
}

// A value may hold the closing tag itself, so only one that the next parameter or nothing follows ends it.
std::optional<std::string_view> take_parameter_value(std::string_view& text) {
  for (size_t end = 0; (end = text.find(kParameterClosing, end)) != std::string_view::npos; ++end) {
    const std::string_view rest = trim(text.substr(end + kParameterClosing.size()));
    if (!rest.empty() && !rest.starts_with(kParameterOpening)) continue;
    std::string_view value = text.substr(0, end);
    if (value.starts_with('\n')) value.remove_prefix(1);
    if (value.ends_with('\n')) value.remove_suffix(1);
    text = rest;
    return value;
  }
  return std::nullopt;
}

// Templates print earlier calls with Python's str(), so models also write its words for the three constants.
std::string parameter_json(std::string_view key, std::string_view value, const ToolSignature& tool) {
  const std::string_view word = trim(value);
  const bool is_null = word == "null" || word == "None";
  if (std::ranges::count(tool.text_parameters, key) > 0) {
    return is_null && std::ranges::count(tool.nullable_parameters, key) > 0 ? "null" : json_string(value);
  }
  if (is_null) return "null";
  if (word == "True" || word == "False") return to_lower(word);
  return checked_json(word).value_or(json_string(value));
}

}  // namespace

std::optional<ToolCall> read_json_call(std::string_view text, bool needs_arguments) {
  const std::optional<std::string> json = checked_json(text);
  if (!json) return std::nullopt;
  const std::string_view name = member_of(*json, "name");
  std::string_view arguments = member_of(*json, "arguments");
  if (arguments.empty()) arguments = member_of(*json, "parameters");
  if (arguments.empty() && !needs_arguments) arguments = "{}";
  if (!name.starts_with('"') || !arguments.starts_with('{')) return std::nullopt;
  try {
    return ToolCall{.name = parse_json(name, "a tool's name"), .arguments = std::string(arguments)};
  } catch (const Error&) {
    return std::nullopt;
  }
}

std::optional<ToolCall> read_xml_call(std::string_view text, std::span<const ToolSignature> tools) {
  const std::optional<std::string_view> name = take_element_name(text, kFunctionOpening);
  if (!name || !text.ends_with(kFunctionClosing)) return std::nullopt;
  text = trim(text.substr(0, text.size() - kFunctionClosing.size()));

  const ToolSignature unknown;
  const auto tool = std::ranges::find(tools, *name, &ToolSignature::name);
  std::string members;
  while (!text.empty()) {
    const std::optional<std::string_view> key = take_element_name(text, kParameterOpening);
    const std::optional<std::string_view> value = take_parameter_value(text);
    if (!key || !value) return std::nullopt;
    members.append(members.empty() ? "" : ", ").append(json_string(*key)).append(": ");
    members += parameter_json(*key, *value, tool == tools.end() ? unknown : *tool);
  }
  return ToolCall{.name = std::string(*name), .arguments = '{' + members + '}'};
}

bool ends_xml_call(std::string_view text) {
  constexpr size_t kMaxOpeningBytes = 256;
  text = trim(text);
  if (!text.ends_with(kFunctionClosing)) return false;
  text = trim(text.substr(0, text.size() - kFunctionClosing.size()));
  const bool has_no_parameters = text.size() <= kMaxOpeningBytes && text.find('>') + 1 == text.size();
  return has_no_parameters || text.ends_with(kParameterClosing);
}

}  // namespace stoker
