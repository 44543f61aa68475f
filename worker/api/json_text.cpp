#include "worker/api/json_text.h"

#include <algorithm>

#include "base/json.h"

namespace stoker {

std::string json_string(std::string_view text) {
  const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, is_plain)) return std::string(1, '"').append(text) += '"';
  // Line readers such as httpx's end a line at these three characters too, which would cut a stream's event in two.
  const auto holds = [text](std::string_view character) { return text.find(character) != std::string_view::npos; };
  const bool only_ascii = holds("\u0085") || holds("\u2028") || holds("\u2029");
  return Json(text).dump(-1, ' ', only_ascii, Json::error_handler_t::replace);
}

}  // namespace stoker
