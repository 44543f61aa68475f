#include "worker/text/jinja/builtins.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "base/error.h"
#include "base/text.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/print.h"
#include "worker/text/utf8.h"

namespace stoker::jinja {
namespace {

using Type = Value::Type;

size_t parameter_position(const Builtin& builtin, std::string_view name) {
  const std::vector<std::string_view> parameters = split(builtin.parameters, ' ');
  const auto found = std::ranges::find(parameters, name);
  if (found == parameters.end()) fail_input("the argument \"{}\" of {} is not supported", one_line(name), builtin.name);
  return found - parameters.begin();
}

void check_count(const Builtin& builtin, size_t count) {
  const size_t most = builtin.parameters.empty() ? 0 : std::ranges::count(builtin.parameters, ' ') + 1;
  if (count > most) fail_input("{} with {} arguments is not supported", builtin.name, count);
}

Value range(const Value& /*subject*/, const Arguments& arguments) {
  constexpr size_t kMaxItems = 100'000;  // as in Jinja's sandbox
  const bool has_start = arguments[1].is_defined();
  const int64_t stop = arguments[has_start ? 1 : 0].as_integer();
  const int64_t step = arguments[2].is_defined() ? arguments[2].as_integer() : 1;
  if (step == 0) fail_input("the step of a range is zero");
  Items items;
  for (int64_t at = has_start ? arguments[0].as_integer() : 0; step > 0 ? at < stop : at > stop;) {
    if (items.size() == kMaxItems) fail_input("a range has more than {} items", kMaxItems);
    items.push_back(Value::integer(at));
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return Value::list(std::move(items));
}

template <Type kType>
Value make_mapping(const Value& /*subject*/, const Arguments& arguments) {
  Members members = arguments[0].is_defined() ? arguments[0].members() : Members();
  for (const auto& [key, value] : arguments.named) put(members, key, value);
  return Value::dict(std::move(members), kType);
}

Value raise_exception(const Value& /*subject*/, const Arguments& arguments) {
  fail_input("{}", one_line(to_string(arguments[0]).as_view()));
}

Value strftime_now(const Value& /*subject*/, const Arguments& arguments) {
  const MarkedText& format = arguments[0].as_text();
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> buffer{};
  Budget::charge(format.size() + buffer.size());
  const std::string_view text(buffer.data(),
                              std::strftime(buffer.data(), buffer.size(), std::string(format.view()).c_str(), &local));
  if (!is_utf8(text)) fail_input("the format of strftime_now is not valid");
  return Value::string(MarkedText(text, format.any_marked(0, format.size())));
}

constexpr Builtin kFunctions[] = {
    {"dict", "*", make_mapping<Type::kDict>},        {"namespace", "*", make_mapping<Type::kNamespace>},
    {"raise_exception", "message", raise_exception}, {"range", "start stop step", range},
    {"strftime_now", "format", strftime_now},
};

template <Type... kTypes>
Value has_type(const Value& subject, const Arguments& /*arguments*/) {
  return Value::boolean((subject.is(kTypes) || ...));
}

template <bool kValue>
Value is_boolean(const Value& subject, const Arguments& /*arguments*/) {
  return Value::boolean(subject.is(Type::kBool) && subject.is_true() == kValue);
}

Value has_remainder(const Value& subject, const Value& divisor, int64_t remainder) {
  return Value::boolean(equal(apply_operator("%", subject, divisor), Value::integer(remainder)));
}

template <char... kOperator>
Value by_operator(const Value& subject, const Arguments& arguments) {
  return apply_operator(std::string{kOperator...}, subject, arguments[0]);
}

// Jinja's undefined value can be iterated over, measured and called, so it passes the tests for those.
constexpr Builtin kTests[] = {
    {"defined", "", [](const Value& subject, const Arguments&) { return Value::boolean(subject.is_defined()); }},
    {"undefined", "", has_type<Type::kUndefined>},
    {"none", "", has_type<Type::kNone>},
    {"boolean", "", has_type<Type::kBool>},
    {"true", "", is_boolean<true>},
    {"false", "", is_boolean<false>},
    {"integer", "", has_type<Type::kInteger, Type::kHugeInteger>},
    {"float", "", has_type<Type::kFloat>},
    {"number", "", has_type<Type::kBool, Type::kInteger, Type::kHugeInteger, Type::kFloat>},
    {"string", "", has_type<Type::kString>},
    {"mapping", "", has_type<Type::kDict>},
    {"sequence", "", has_type<Type::kUndefined, Type::kString, Type::kList, Type::kTuple, Type::kDict>},
    {"iterable", "",
     has_type<Type::kUndefined, Type::kString, Type::kList, Type::kTuple, Type::kGenerator, Type::kDict>},
    {"callable", "", has_type<Type::kUndefined, Type::kFunction>},
    {"odd", "", [](const Value& subject, const Arguments&) { return has_remainder(subject, Value::integer(2), 1); }},
    {"even", "", [](const Value& subject, const Arguments&) { return has_remainder(subject, Value::integer(2), 0); }},
    {"divisibleby", "num",
     [](const Value& subject, const Arguments& arguments) { return has_remainder(subject, arguments[0], 0); }},
    {"sameas", "other",
     [](const Value& subject, const Arguments& other) { return Value::boolean(subject.is_same(other[0])); }},
    {"in", "seq", by_operator<'i', 'n'>},
    {"==", "other", by_operator<'=', '='>},
    {"eq", "other", by_operator<'=', '='>},
    {"equalto", "other", by_operator<'=', '='>},
    {"!=", "other", by_operator<'!', '='>},
    {"ne", "other", by_operator<'!', '='>},
    {"<", "other", by_operator<'<'>},
    {"lt", "other", by_operator<'<'>},
    {"<=", "other", by_operator<'<', '='>},
    {"le", "other", by_operator<'<', '='>},
    {">", "other", by_operator<'>'>},
    {"gt", "other", by_operator<'>'>},
    {">=", "other", by_operator<'>', '='>},
    {"ge", "other", by_operator<'>', '='>},
};

}  // namespace

const Value& Arguments::operator[](size_t index) const {
  static const Value undefined;
  return index < positional.size() ? positional[index] : undefined;
}

Builtins functions() { return kFunctions; }
Builtins tests() { return kTests; }

const Builtin& find_builtin(Builtins builtins, std::string_view name, std::string_view kind) {
  const auto found = std::ranges::find(builtins, name, &Builtin::name);
  if (found == builtins.end()) fail_input("the {} \"{}\" is not supported", kind, one_line(name));
  return *found;
}

Value invoke(const Builtin& builtin, const Value& subject, Arguments arguments) {
  Budget::charge(Budget::kStep);
  if (builtin.parameters != "*") {
    check_count(builtin, arguments.positional.size());
    for (auto& [name, value] : std::exchange(arguments.named, {})) {
      const size_t position = parameter_position(builtin, name.as_view());
      if (position >= arguments.positional.size()) arguments.positional.resize(position + 1);
      arguments.positional[position] = std::move(value);
    }
  }
  return builtin.run(subject, arguments);
}

Value apply_operator(std::string_view name, const Value& left, const Value& right) {
  return invoke(find_builtin(operators(), name, "operator"), left, {.positional = {right}});
}

Value apply_method(std::string_view name, const Value& subject, Items arguments) {
  return invoke(find_builtin(methods(), name, "method"), subject, {.positional = std::move(arguments)});
}

}  // namespace stoker::jinja
