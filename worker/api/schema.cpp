#include "worker/api/schema.h"

#include <algorithm>
#include <array>

#include "base/json.h"
#include "base/units.h"

namespace stoker {
namespace {

constexpr size_t kMaxSchemaBytes = 128 * kKiB;
// With maxProperties, the grammar grows with the square of the number of properties.
constexpr size_t kMaxCountedProperties = 32;

constexpr std::array kNeverEnforced = {
    "not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"};
// XGrammar follows the first of these that a schema has, and none of the schema's other keywords.
constexpr std::array kExclusive = {"$ref", "const", "enum", "anyOf", "oneOf", "allOf"};
// It follows these only where the type is known.
constexpr std::array kOfAType = {"properties",
                                 "required",
                                 "additionalProperties",
                                 "unevaluatedProperties",
                                 "patternProperties",
                                 "propertyNames",
                                 "minProperties",
                                 "maxProperties",
                                 "items",
                                 "prefixItems",
                                 "unevaluatedItems",
                                 "minItems",
                                 "maxItems",
                                 "pattern",
                                 "minLength",
                                 "maxLength",
                                 "minimum",
                                 "maximum",
                                 "exclusiveMinimum",
                                 "exclusiveMaximum",
                                 "multipleOf"};

const Json& member(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

bool has_type(const Json& schema, const char* type) {
  const Json& types = member(schema, "type");
  return std::ranges::any_of(types, [type](const Json& each) { return each == type; });  // a string is its own one item
}

// XGrammar keeps the quotes and backslashes of JSON out of a pattern's matches only if the pattern is ASCII.
bool may_break_its_string(const std::string& pattern) {
  const bool is_ascii = std::ranges::all_of(pattern, [](char byte) { return byte >= ' ' && byte <= '~'; });
  return !is_ascii && (pattern.find_first_of(".\\\"") != std::string::npos || pattern.find("[^") != std::string::npos);
}

// XGrammar's own patterns for these formats allow 30 February and 010.0.0.1, which clients reject. Empty for the
// others.
std::string pattern_of_format(const Json& format) {
  const std::string byte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string day = R"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
  const std::string leap_year = R"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)";
  std::string date = R"(([1-9]\d{3}-()" + day + ")|(" + leap_year + ")-02-29)";
  std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  if (format == "ipv4") return byte + R"((\.)" + byte + "){3}";
  if (format == "date") return date;
  if (format == "time") return time;
  return format == "date-time" ? date + 'T' + time : "";
}

// Rewrites one schema in place, and then those inside it.
class SchemaRewriter {
 public:
  SchemaRewriter(Json& schema, std::string path, bool strict)
      : schema_(schema), path_(std::move(path)), strict_(strict) {}

  void run() {
    if (!schema_.is_object()) return;
    drop_unenforced();
    settle_type();
    if (has_type(schema_, "object")) complete_object();
    // XGrammar allows no items or members that a schema does not describe, which is of no use if it describes none.
    if (has_type(schema_, "array") && !has("items") && !has("prefixItems") && !has("unevaluatedItems"))
      schema_["items"] = true;
    // A format is only an annotation, but XGrammar would follow it in place of these.
    if (has("pattern") || has("minLength") || has("maxLength")) schema_.erase("format");
    if (const std::string pattern = has("format") ? pattern_of_format(schema_["format"]) : ""; !pattern.empty()) {
      schema_.erase("format");
      schema_["pattern"] = pattern;
    }
    rewrite_inner();
  }

 private:
  bool has(const char* key) const { return schema_.contains(key); }

  void drop(const char* key, std::string_view where = "") {
    if (schema_.erase(key) == 0 || !strict_) return;
    const std::string place = formatted("{}.{}", path_, key);
    throw RequestError(formatted("'{}' cannot be enforced{}; remove it, or set 'strict' to false", place, where), place,
                       "unsupported_value");
  }

  void drop_unenforced() {
    for (const char* key : kNeverEnforced) drop(key);
    if (member(schema_, "uniqueItems") == true) drop("uniqueItems");
    if (member(schema_, "minProperties") > 1) drop("minProperties");  // a grammar cannot keep names from repeating
    if (member(schema_, "properties").size() > kMaxCountedProperties)
      drop("maxProperties", " beside so many 'properties'");
    if (has("properties") || has("propertyNames")) drop("patternProperties", " beside 'properties' or 'propertyNames'");
    if (has("properties")) drop("propertyNames", " beside 'properties'");
    if (const Json& pattern = member(schema_, "pattern"); pattern.is_string() && may_break_its_string(pattern)) {
      drop("pattern", ", as it has both wildcards or escapes and characters beyond ASCII");
    }
    // A discriminator promises that the branches exclude each other.
    if (has("discriminator") && has("oneOf") && !has("anyOf")) {
      Json branches = std::move(schema_["oneOf"]);
      schema_.erase("oneOf");
      schema_["anyOf"] = std::move(branches);
    }
  }

  void settle_type() {
    const auto* first = std::ranges::find_if(kExclusive, [this](const char* key) { return has(key); });
    if (first != kExclusive.end()) {
      const std::string beside = formatted(" beside '{}'", *first);
      std::for_each(first + 1, kExclusive.end(), [&](const char* key) {
        if (std::string_view(key) != "enum") drop(key, beside);
      });
      for (const char* key : kOfAType) drop(key, beside);
      if (std::string_view(*first).ends_with("Of") && has("type")) pass_type_down(schema_[*first]);
    } else if (!has("type")) {
      if (has("properties") || has("additionalProperties")) {
        schema_["type"] = "object";
      } else if (has("items") || has("prefixItems")) {
        schema_["type"] = "array";
      } else {
        for (const char* key : kOfAType) drop(key, " without a 'type'");
      }
    }
  }

  void pass_type_down(Json& branches) const {
    for (Json& branch : branches) {
      if (branch.is_object()) branch.emplace("type", Json(member(schema_, "type")));
    }
  }

  void complete_object() {
    if (std::ranges::any_of(kExclusive, [this](const char* key) { return has(key); })) return;
    if (!has("properties") && !has("patternProperties") && !has("unevaluatedProperties"))
      schema_.emplace("additionalProperties", true);
    // XGrammar requires only the names that have a schema.
    for (const Json& name : Json(member(schema_, "required"))) {
      if (!name.is_string() || member(schema_, "properties").contains(name)) continue;
      drop("patternProperties", " beside 'required'");
      drop("propertyNames", " beside 'required'");
      const Json others = member(schema_, "additionalProperties");
      Json& properties = schema_["properties"];
      if (properties.is_null() || properties.is_object())
        properties[name.get<std::string>()] = others.is_null() ? Json::object() : others;
    }
  }

  void rewrite_inner() {
    for (auto& [key, value] : schema_.get_ref<Json::object_t&>()) {
      const auto is_one_of = [&key](std::initializer_list<std::string_view> keys) {
        return std::ranges::count(keys, key) > 0;
      };
      const std::string path = formatted("{}.{}", path_, key);
      if (key == "propertyNames" && value.is_object()) value.emplace("type", "string");
      if (is_one_of({"items", "additionalProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"})) {
        SchemaRewriter(value, path, strict_).run();
      } else if (is_one_of({"anyOf", "oneOf", "allOf", "prefixItems"}) && value.is_array()) {
        for (size_t i = 0; i < value.size(); ++i) SchemaRewriter(value[i], formatted("{}[{}]", path, i), strict_).run();
      } else if (is_one_of({"properties", "patternProperties", "$defs", "definitions"}) && value.is_object()) {
        for (auto& [name, inner] : value.get_ref<Json::object_t&>())
          SchemaRewriter(inner, formatted("{}.{:.64}", path, name), strict_).run();
      }
    }
  }

  Json& schema_;
  std::string path_;
  bool strict_;
};

// `steps` bounds the work, as references may form cycles.
void gather_text_values(const Json& schema, const Json& root, int& steps, TextValues& values) {
  if (--steps < 0) return;
  const auto add_listed = [&values](const Json& value) {
    values.null |= value.is_null();
    if (value.is_string()) values.words.push_back(value);
  };
  const auto* branches = std::ranges::find_if(kExclusive, [&](const char* key) { return schema.contains(key); });
  const std::string_view kind = branches == kExclusive.end() ? "" : *branches;
  if (kind.empty()) {
    const bool limited = schema.contains("pattern") || schema.contains("format") || schema.contains("minLength") ||
                         schema.contains("maxLength");
    (limited ? values.limited_text : values.any_text) |= has_type(schema, "string");
    values.null |= has_type(schema, "null");
  } else if (kind == "const") {
    add_listed(schema["const"]);
  } else if (kind == "enum") {
    std::ranges::for_each(schema["enum"], add_listed);
  } else if (kind != "$ref") {
    for (const Json& branch : schema[*branches]) gather_text_values(branch, root, steps, values);
  } else if (schema["$ref"].is_string()) {
    const std::string reference = schema["$ref"];
    const Json& definitions = member(root, reference.starts_with("#/$defs/") ? "$defs" : "definitions");
    gather_text_values(member(definitions, reference.substr(reference.rfind('/') + 1).c_str()), root, steps, values);
  }
}

}  // namespace

Json enforceable_schema(const Field& schema, bool strict) {
  if (schema && !schema.json().is_object()) schema.refuse("must be an object", "invalid_type");
  if (const size_t bytes = to_text(schema.json()).size(); bytes > kMaxSchemaBytes) {
    schema.refuse(formatted("has {} bytes, and the limit is {}", bytes, kMaxSchemaBytes));
  }
  Json result = schema ? schema.json() : Json{{"type", "object"}};
  SchemaRewriter(result, schema.path(), strict).run();
  return result;
}

TextValues text_values_of(const Json& schema, const Json& root) {
  TextValues values;
  int steps = 256;
  gather_text_values(schema, root, steps, values);
  return values;
}

}  // namespace stoker
