#pragma once

#include <cstddef>
#include <span>
#include <string_view>

#include "worker/text/jinja/value.h"

namespace stoker::jinja {

struct Arguments {
  // Undefined for an argument that was not given.
  const Value& operator[](size_t index) const;

  Items positional;
  Members named;  // only for a builtin that takes any arguments
};

// An operator, filter, test, method or global function.
struct Builtin {
  std::string_view name;
  std::string_view parameters;  // those after the subject, separated by spaces; "*" for any
  Value (*run)(const Value& subject, const Arguments& arguments);
};

using Builtins = std::span<const Builtin>;

Builtins operators();  // also "." and "[]" for look-up, "[:]" for a slice, and "list", "tuple" and "dict" for literals
Builtins filters();
Builtins tests();
Builtins methods();
Builtins functions();  // these ignore the subject

// Throws a bad-input Error if there is none. `kind` is what that calls it.
const Builtin& find_builtin(Builtins builtins, std::string_view name, std::string_view kind);

// Puts named arguments in their places, and runs the builtin.
Value invoke(const Builtin& builtin, const Value& subject, Arguments arguments);

// Shorthands for the builtins that are made of others.
Value apply_operator(std::string_view name, const Value& left, const Value& right);
Value apply_method(std::string_view name, const Value& subject, Items arguments);

}  // namespace stoker::jinja
