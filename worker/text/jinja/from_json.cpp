#include "worker/text/jinja/from_json.h"

#include "base/error.h"
#include "base/json.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/utf8.h"

namespace stoker::jinja {
namespace {

Value marked_string(std::string_view text) {
  if (!is_utf8(text)) fail_input("the chat holds text that is not UTF-8");
  return Value::string(MarkedText(text, true));
}

// Some templates spell a special token around the role, as in '<|' + role + '|>', so the standard roles are trusted.
bool is_standard_role(const std::string& key, const Json& value) {
  if (key != "role" || !value.is_string()) return false;
  const auto& role = value.get_ref<const std::string&>();
  return role == "system" || role == "developer" || role == "user" || role == "assistant" || role == "tool";
}

}  // namespace

Value from_json(const Json& json) {
  if (json.is_string()) return marked_string(json.get_ref<const std::string&>());
  if (json.is_boolean()) return Value::boolean(json.get<bool>());
  if (json.is_number_float()) return Value::real(json.get<double>());
  if (json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX) return Value::huge_integer(json.get<uint64_t>());
  if (json.is_number()) return Value::integer(json.get<int64_t>());
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(from_json(item));
    return Value::list(std::move(items));
  }
  if (!json.is_object()) return Value::none();
  Members members;
  for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
    members.emplace_back(marked_string(key), is_standard_role(key, value)
                                                 ? Value::string(value.get_ref<const std::string&>())
                                                 : from_json(value));
  }
  return Value::dict(std::move(members));
}

Value from_json_text(std::string_view text) {
  Budget::charge(text.size(), Budget::kStep);
  return from_json(parse_json(text, "the text for from_json"));
}

}  // namespace stoker::jinja
