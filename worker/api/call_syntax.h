#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "worker/api/plan.h"

// One tool call, without any tags around it. The readers give nothing for a call that is malformed.

namespace stoker {

struct ToolCall {
  size_t index = 0;  // among the calls of its choice
  std::string name;
  std::string arguments;  // JSON text
};

// {"name": ..., "arguments": {...}}, or with "parameters". The arguments keep the model's own spelling.
std::optional<ToolCall> read_json_call(std::string_view text, bool needs_arguments);

// <function=NAME><parameter=KEY>VALUE</parameter>...</function>
std::optional<ToolCall> read_xml_call(std::string_view text, std::span<const ToolSignature> tools);

// Whether an XML call may end with `text`, and is not in the middle of a value. Takes no longer for a long text.
bool ends_xml_call(std::string_view text);

}  // namespace stoker
