#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/format.h"
#include "worker/text/jinja/print.h"
#include "worker/text/utf8.h"

namespace stoker::jinja {
namespace {

using Type = Value::Type;

void check_overflow(bool overflowed) {
  if (overflowed) fail_input("integers beyond 64 bits are not supported");
}

bool both_integers(const Value& left, const Value& right) { return left.is_integer() && right.is_integer(); }

Value concatenate(const Value& left, const Arguments& right) {
  MarkedText text;
  print(left, text);
  print(right[0], text);
  return Value::string(std::move(text));
}

Value add(const Value& left, const Arguments& arguments) {
  const Value& right = arguments[0];
  if (int64_t sum = 0; both_integers(left, right)) {
    check_overflow(__builtin_add_overflow(left.as_integer(), right.as_integer(), &sum));
    return Value::integer(sum);
  }
  if (left.is_number() && right.is_number()) return Value::real(left.as_number() + right.as_number());
  if (left.type() != right.type() || !(left.is(Type::kString) || left.has_items())) {
    fail_input("cannot add {} to {}", right.type_name(), left.type_name());
  }
  if (left.is(Type::kString)) return concatenate(left, arguments);
  Items items = left.items();
  items.insert(items.end(), right.items().begin(), right.items().end());
  return Value::list(std::move(items), left.type());
}

Value subtract(const Value& left, const Arguments& right) {
  if (!both_integers(left, right[0])) return Value::real(left.as_number() - right[0].as_number());
  int64_t difference = 0;
  check_overflow(__builtin_sub_overflow(left.as_integer(), right[0].as_integer(), &difference));
  return Value::integer(difference);
}

Value repeat(const Value& sequence, int64_t times) {
  times = std::max<int64_t>(times, 0);
  if (sequence.is(Type::kString)) {
    Budget::charge(times, sequence.as_text().size() + 1);
    MarkedText text;
    while (times-- > 0) text.append(sequence.as_text());
    return Value::string(std::move(text));
  }
  Budget::charge(times, (sequence.items().size() + 1) * Budget::kItem);
  Items items;
  while (times-- > 0) items.insert(items.end(), sequence.items().begin(), sequence.items().end());
  return Value::list(std::move(items), sequence.type());
}

Value product(const Value& left, const Value& right) {
  if (!left.is_number()) return repeat(left, right.as_integer());
  if (!right.is_number()) return repeat(right, left.as_integer());
  if (!both_integers(left, right)) return Value::real(left.as_number() * right.as_number());
  int64_t product = 0;
  check_overflow(__builtin_mul_overflow(left.as_integer(), right.as_integer(), &product));
  return Value::integer(product);
}

Value power(const Value& base, const Arguments& arguments) {
  const Value& exponent = arguments[0];
  if (!both_integers(base, exponent) || exponent.as_integer() < 0) {
    const double result = std::pow(base.as_number(), exponent.as_number());
    if (!std::isfinite(result)) fail_input("a power is not a finite real number");
    return Value::real(result);
  }
  Value result = Value::integer(1);
  for (int64_t times = exponent.as_integer(); times > 0; --times) result = apply_operator("*", result, base);
  return result;
}

double divisor(const Value& value) {
  if (value.as_number() == 0) fail_input("division by zero");
  return value.as_number();
}

// Python's divmod(), which rounds down.
std::pair<Value, Value> divide_down(const Value& left, const Value& right) {
  const double by = divisor(right);
  if (!both_integers(left, right)) {
    double rest = std::fmod(left.as_number(), by);
    if (rest != 0 && (rest < 0) != (by < 0)) rest += by;
    return {Value::real(std::round((left.as_number() - rest) / by)), Value::real(rest)};
  }
  const int64_t top = left.as_integer();
  const int64_t bottom = right.as_integer();
  check_overflow(top == std::numeric_limits<int64_t>::min() && bottom == -1);
  const int64_t borrow = top % bottom != 0 && (top < 0) != (bottom < 0) ? 1 : 0;
  return {Value::integer(top / bottom - borrow), Value::integer(top % bottom + borrow * bottom)};
}

Value modulo(const Value& left, const Arguments& right) {
  if (left.is(Type::kString)) return format_percent(left, right[0]);
  return divide_down(left, right[0]).second;
}

Value contains(const Value& part, const Arguments& arguments) {
  const Value& whole = arguments[0];
  if (whole.is(Type::kString)) {
    Budget::charge(whole.as_text().size());
    return Value::boolean(find_text(whole.as_view(), part.as_view()) != std::string_view::npos);
  }
  if (whole.is(Type::kDict)) return Value::boolean(whole.find(part).has_value());
  const Value list = to_list(whole);
  return Value::boolean(std::ranges::any_of(list.items(), [&](const Value& item) { return equal(item, part); }));
}

Value loop_attribute(const Value& loop, std::string_view name) {
  const Items& items = loop.items();
  const auto index = static_cast<int64_t>(loop.loop_index());
  const int64_t after = std::ssize(items) - index - 1;
  if (name == "index0") return Value::integer(index);
  if (name == "index") return Value::integer(index + 1);
  if (name == "revindex0") return Value::integer(after);
  if (name == "revindex") return Value::integer(after + 1);
  if (name == "first") return Value::boolean(index == 0);
  if (name == "last") return Value::boolean(after == 0);
  if (name == "length") return Value::integer(std::ssize(items));
  if (name == "previtem" && index > 0) return items[index - 1];
  if (name == "nextitem" && after > 0) return items[index + 1];
  return {};
}

// So `schema.items` is the method even where the schema has such a key, as it is in Jinja.
bool names_dict_method(const Value& subject, const Value& key) {
  if (!subject.is(Type::kDict) || !key.is(Type::kString)) return false;
  const std::string_view name = key.as_view();
  return name == "items" || name == "keys" || name == "values" || name == "get";
}

// Where each character starts, and then where the text ends.
std::vector<size_t> character_offsets(std::string_view text) {
  Budget::charge(text.size(), 4);
  std::vector<size_t> offsets = {0};
  while (offsets.back() < text.size()) offsets.push_back(offsets.back() + character_at(text, offsets.back()).bytes);
  return offsets;
}

Value item_at(const Value& sequence, int64_t index) {
  const bool is_text = sequence.is(Type::kString);
  const std::vector<size_t> offsets = is_text ? character_offsets(sequence.as_view()) : std::vector<size_t>();
  const int64_t length = is_text ? std::ssize(offsets) - 1 : std::ssize(sequence.items());
  if (index < -length || index >= length) return {};
  if (index < 0) index += length;
  return is_text ? Value::string(sequence.as_text().slice(offsets[index], offsets[index + 1]))
                 : sequence.items()[index];
}

Value get_item(const Value& subject, const Arguments& arguments) {
  const Value& key = arguments[0];
  if (!subject.is_defined()) fail_input("cannot read \"{}\" of an undefined value", one_line(to_string(key).as_view()));
  if (subject.is(Type::kDict) || subject.is(Type::kNamespace)) {
    return subject.find(key).value_or(names_dict_method(subject, key) ? Value::function(nullptr) : Value());
  }
  if (subject.is(Type::kLoop) && key.is(Type::kString)) return loop_attribute(subject, key.as_view());
  if (key.is_integer() && (subject.is(Type::kString) || subject.has_items())) return item_at(subject, key.as_integer());
  return {};
}

Value get_attribute(const Value& subject, const Arguments& name) {
  return names_dict_method(subject, name[0]) ? Value::function(nullptr) : get_item(subject, name);
}

// Calls `visit` with each index that [start:stop:step] selects.
template <typename Visit>
void visit_slice(int64_t length, const Arguments& bounds, const Visit& visit) {
  const int64_t step = bounds[2].is(Type::kNone) ? 1 : std::clamp(bounds[2].as_integer(), -length - 1, length + 1);
  if (step == 0) fail_input("the step of a slice is zero");
  const int64_t lowest = step > 0 ? 0 : -1;
  const int64_t highest = lowest + length;
  const auto place = [&](const Value& bound, int64_t fallback) {
    if (bound.is(Type::kNone)) return fallback;
    return std::clamp(bound.as_integer() < 0 ? bound.as_integer() + length : bound.as_integer(), lowest, highest);
  };
  const int64_t stop = place(bounds[1], step > 0 ? highest : lowest);
  for (int64_t at = place(bounds[0], step > 0 ? lowest : highest); step > 0 ? at < stop : at > stop; at += step) {
    visit(at);
  }
}

Value slice(const Value& subject, const Arguments& bounds) {
  if (subject.is(Type::kString)) {
    const std::vector<size_t> offsets = character_offsets(subject.as_view());
    MarkedText text;
    visit_slice(std::ssize(offsets) - 1, bounds,
                [&](int64_t at) { text.append(subject.as_text(), offsets[at], offsets[at + 1]); });
    return Value::string(std::move(text));
  }
  Items items;
  visit_slice(std::ssize(subject.items()), bounds, [&](int64_t at) { items.push_back(subject.items()[at]); });
  return Value::list(std::move(items), subject.type());
}

Value dict_literal(const Value& /*subject*/, const Arguments& keys_and_values) {
  Members members;
  for (size_t i = 0; i < keys_and_values.positional.size(); i += 2) {
    put(members, keys_and_values[i], keys_and_values[i + 1]);
  }
  return Value::dict(std::move(members));
}

bool at_most(const Value& left, const Value& right) { return less(left, right) || equal(left, right); }

constexpr Builtin kOperators[] = {
    {"[]", "*", get_item},
    {".", "*", get_attribute},
    {"[:]", "*", slice},
    {"~", "*", concatenate},
    {"+", "*", add},
    {"-", "*", subtract},
    {"*", "*", [](const Value& a, const Arguments& b) { return product(a, b[0]); }},
    {"/", "*", [](const Value& a, const Arguments& b) { return Value::real(a.as_number() / divisor(b[0])); }},
    {"//", "*", [](const Value& a, const Arguments& b) { return divide_down(a, b[0]).first; }},
    {"%", "*", modulo},
    {"**", "*", power},
    {"==", "*", [](const Value& a, const Arguments& b) { return Value::boolean(equal(a, b[0])); }},
    {"!=", "*", [](const Value& a, const Arguments& b) { return Value::boolean(!equal(a, b[0])); }},
    {"<", "*", [](const Value& a, const Arguments& b) { return Value::boolean(less(a, b[0])); }},
    {">", "*", [](const Value& a, const Arguments& b) { return Value::boolean(less(b[0], a)); }},
    {"<=", "*", [](const Value& a, const Arguments& b) { return Value::boolean(at_most(a, b[0])); }},
    {">=", "*", [](const Value& a, const Arguments& b) { return Value::boolean(at_most(b[0], a)); }},
    {"in", "*", contains},
    {"not", "*", [](const Value& a, const Arguments&) { return Value::boolean(!a.is_true()); }},
    {"negate", "*",
     [](const Value& a, const Arguments&) {
       return a.is_integer() ? product(a, Value::integer(-1)) : Value::real(-a.as_number());
     }},
    {"list", "*", [](const Value&, const Arguments& items) { return Value::list(items.positional); }},
    {"tuple", "*", [](const Value&, const Arguments& items) { return Value::list(items.positional, Type::kTuple); }},
    {"dict", "*", dict_literal},
};

}  // namespace

Builtins operators() { return kOperators; }

}  // namespace stoker::jinja
