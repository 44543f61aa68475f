#pragma once

#include <optional>
#include <string>
#include <string_view>

// Finds the `model` that a request names. These take time in proportion to the text, and memory that does not grow
// with it. Any thread may call.

namespace stoker {

// A longer name is cut to this, and then matches no worker.
inline constexpr size_t kLongestModelName = 4096;

// The member of a JSON object. Throws an HttpError if the text is no such object, or nests deeper than `max_depth`.
std::optional<std::string> model_in_json(std::string_view body, int max_depth);

// The field of a multipart form, of which `body` may be only the start.
std::optional<std::string> model_in_form(std::string_view body, std::string_view content_type);

// The parameter in the query of a request's target.
std::optional<std::string> model_in_query(std::string_view target);

}  // namespace stoker
