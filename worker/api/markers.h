#pragma once

#include <string_view>

// The tags with which models mark the parts of an answer.

namespace stoker {

inline constexpr std::string_view kThinkOpening = "<think>";
inline constexpr std::string_view kThinkClosing = "</think>";
inline constexpr std::string_view kCallOpening = "<tool_call>";
inline constexpr std::string_view kCallClosing = "</tool_call>";
inline constexpr std::string_view kFunctionOpening = "<function=";
inline constexpr std::string_view kFunctionClosing = "</function>";
inline constexpr std::string_view kParameterOpening = "<parameter=";
inline constexpr std::string_view kParameterClosing = "</parameter>";

inline constexpr std::string_view kWhiteSpace = " \t\r\n";

// Some tokenizers make special tokens of these, which must then count as text all the same.
constexpr bool is_thinking_tag(std::string_view token) { return token == kThinkOpening || token == kThinkClosing; }
constexpr bool is_call_tag(std::string_view token) { return token == kCallOpening || token == kCallClosing; }

}  // namespace stoker
