#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/format.h"
#include "worker/text/jinja/from_json.h"
#include "worker/text/jinja/print.h"
#include "worker/text/jinja/strings.h"

namespace stoker::jinja {
namespace {

using Type = Value::Type;

// Follows a path such as "function.name". Without a path, gives the item itself.
Value follow(Value item, const Value& path) {
  if (path.is_absent()) return item;
  if (!path.is(Type::kString)) return apply_operator("[]", item, path);
  for (const std::string_view step : split(path.as_view(), '.')) {
    const std::optional<int64_t> index = whole_number<int64_t>(step);
    item = apply_operator("[]", item, index ? Value::integer(*index) : Value::string(step));
  }
  return item;
}

// What sorting and unique compare.
Value key_of(const Value& item, const Value& case_sensitive, const Value& path) {
  Value key = follow(item, path);
  return key.is(Type::kString) && !case_sensitive.is_true() ? Value::string(lower_case(key.as_text())) : key;
}

Arguments arguments_from(const Arguments& arguments, size_t first) {
  return {{arguments.positional.begin() + static_cast<ptrdiff_t>(first), arguments.positional.end()}, arguments.named};
}

Value length(const Value& subject, const Arguments& /*arguments*/) {
  if (subject.is(Type::kString)) return Value::integer(static_cast<int64_t>(count_characters(subject.as_view())));
  return Value::integer(subject.has_items() ? std::ssize(subject.items()) : std::ssize(to_list(subject).items()));
}

Value default_value(const Value& subject, const Arguments& arguments) {
  if (subject.is_defined() && (!arguments[1].is_true() || subject.is_true())) return subject;
  return arguments.positional.empty() ? Value::string("") : arguments[0];
}

Value spaces_or_text(const Value& width) {
  return width.is(Type::kString) ? width : apply_operator("*", Value::string(" "), Value::integer(width.as_integer()));
}

Value tojson(const Value& subject, const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments[0].is_true(), .sort_keys = arguments[3].is_true()};
  if (!arguments[1].is_absent()) style.indent = spaces_or_text(arguments[1]).as_text();
  if (arguments[2].is_absent()) {
    style.item_separator = MarkedText(style.indent ? "," : ", ");
    style.key_separator = MarkedText(": ");
  } else {
    style.item_separator = follow(arguments[2], Value::integer(0)).as_text();
    style.key_separator = follow(arguments[2], Value::integer(1)).as_text();
  }
  return Value::string(to_json(subject, style));
}

Value indent(const Value& subject, const Arguments& arguments) {
  const Value margin = spaces_or_text(arguments[0].is_defined() ? arguments[0] : Value::integer(4));
  const Value lines = apply_method("splitlines", apply_operator("+", subject, Value::string("\n")), {});
  MarkedText text;
  for (const Value& line : lines.items()) {
    const bool is_first = &line == lines.items().data();
    if (!is_first) text.append("\n");
    if (is_first ? arguments[1].is_true() : line.is_true() || arguments[2].is_true()) print(margin, text);
    print(line, text);
  }
  return Value::string(std::move(text));
}

Value join(const Value& subject, const Arguments& arguments) {
  const Value list = to_list(subject);
  Items parts;
  for (const Value& item : list.items()) parts.push_back(to_string(follow(item, arguments[1])));
  return apply_method("join", to_string(arguments[0]), {Value::list(std::move(parts))});
}

Value replace_filter(const Value& subject, const Arguments& arguments) {
  return apply_method("replace", to_string(subject), {to_string(arguments[0]), to_string(arguments[1]), arguments[2]});
}

Value title(const Value& subject, const Arguments& /*arguments*/) {
  return Value::string(capitalize_words(to_string(subject).as_text(), [](char32_t previous) {
    return is_space(previous) || std::u32string_view(U"-({[<").find(previous) != std::u32string_view::npos;
  }));
}

Value reverse(const Value& subject, const Arguments& /*arguments*/) {
  return invoke(find_builtin(operators(), "[:]", "operator"), subject.is(Type::kString) ? subject : to_list(subject),
                {.positional = {Value::none(), Value::none(), Value::integer(-1)}});
}

Value map(const Value& subject, const Arguments& arguments) {
  const Value list = subject.is_true() ? to_list(subject) : Value::list({});
  const Value options = Value::dict(arguments.named);
  const std::optional<Value> path = options.find(Value::string("attribute"));
  const Value fallback = options.find(Value::string("default")).value_or(Value());
  Items results;
  for (const Value& item : list.items()) {
    if (path && arguments.positional.empty()) {
      const Value found = follow(item, *path);
      results.push_back(found.is_defined() || fallback.is_absent() ? found : fallback);
    } else {
      const Builtin& filter = find_builtin(filters(), arguments[0].as_view(), "filter");
      if (filter.name == "map") fail_input("mapping the filter \"map\" is not supported");
      results.push_back(invoke(filter, item, arguments_from(arguments, 1)));
    }
  }
  return Value::list(std::move(results), Type::kGenerator);
}

template <bool kKeep, bool kByAttribute>
Value select(const Value& subject, const Arguments& arguments) {
  constexpr size_t kTestName = kByAttribute ? 1 : 0;
  const Value list = subject.is_true() ? to_list(subject) : Value::list({});
  Items kept;
  for (const Value& item : list.items()) {
    Value verdict = kByAttribute ? follow(item, arguments[0]) : item;
    if (arguments[kTestName].is_defined()) {
      const Builtin& test = find_builtin(tests(), arguments[kTestName].as_view(), "test");
      verdict = invoke(test, verdict, arguments_from(arguments, kTestName + 1));
    }
    if (verdict.is_true() == kKeep) kept.push_back(item);
  }
  return Value::list(std::move(kept), Type::kGenerator);
}

Value sorted(const Value& subject, bool descending, const Value& case_sensitive, const Value& path) {
  const Value list = to_list(subject);
  Items keys;
  std::vector<size_t> order;
  for (const Value& item : list.items()) {
    order.push_back(keys.size());
    keys.push_back(key_of(item, case_sensitive, path));
  }
  std::ranges::stable_sort(
      order, [&](size_t a, size_t b) { return descending ? less(keys[b], keys[a]) : less(keys[a], keys[b]); });
  Items items;
  for (const size_t index : order) items.push_back(list.items()[index]);
  return Value::list(std::move(items));
}

Value dictsort(const Value& subject, const Arguments& arguments) {
  const Value column = Value::integer(equal(arguments[1], Value::string("value")) ? 1 : 0);
  return sorted(apply_method("items", subject, {}), arguments[2].is_true(), arguments[0], column);
}

template <bool kLargest>
Value extreme(const Value& subject, const Arguments& arguments) {
  return follow(sorted(subject, kLargest, arguments[0], arguments[1]), Value::integer(0));
}

Value unique(const Value& subject, const Arguments& arguments) {
  const Value list = to_list(subject);
  Members seen;
  Items items;
  for (const Value& item : list.items()) {
    put(seen, key_of(item, arguments[0], arguments[1]), Value());
    if (seen.size() > items.size()) items.push_back(item);
  }
  return Value::list(std::move(items), Type::kGenerator);
}

Value sum(const Value& subject, const Arguments& arguments) {
  const Value list = to_list(subject);
  Value total = arguments[1].is_defined() ? arguments[1] : Value::integer(0);
  for (const Value& item : list.items()) total = apply_operator("+", total, follow(item, arguments[0]));
  return total;
}

std::optional<double> read_number(const Value& value) {
  if (value.is_number() || !value.is_defined()) return value.as_number();
  if (!value.is(Type::kString)) return std::nullopt;
  Budget::charge(value.as_text().size());
  return whole_number<double>(trim(value.as_view()));
}

Value to_float(const Value& subject, const Arguments& fallback) {
  if (const std::optional<double> number = read_number(subject)) return Value::real(*number);
  return fallback[0].is_defined() ? fallback[0] : Value::real(0);
}

Value to_integer(const Value& subject, const Arguments& fallback) {
  if (subject.is_integer()) return Value::integer(subject.as_integer());
  const std::optional<double> number = read_number(subject);
  if (!number || std::isnan(*number)) return fallback[0].is_defined() ? fallback[0] : Value::integer(0);
  if (std::abs(*number) >= 0x1p53) fail_input("converting a number beyond 2^53 to an integer is not supported");
  return Value::integer(static_cast<int64_t>(*number));
}

Value absolute(const Value& subject, const Arguments& /*arguments*/) {
  return apply_operator("*", subject, Value::integer(subject.as_number() < 0 ? -1 : 1));
}

Value items(const Value& subject, const Arguments& /*arguments*/) {
  return Value::list(subject.is_defined() ? apply_method("items", subject, {}).items() : Items(), Type::kGenerator);
}

Value format_filter(const Value& subject, const Arguments& arguments) {
  return format_percent(to_string(subject), arguments.named.empty() ? Value::list(arguments.positional, Type::kTuple)
                                                                    : Value::dict(arguments.named));
}

Value stringify(const Value& subject, const Arguments& /*arguments*/) { return to_string(subject); }

constexpr Builtin kFilters[] = {
    {"abs", "", absolute},
    {"capitalize", "", [](const Value& v, const Arguments&) { return apply_method("capitalize", to_string(v), {}); }},
    {"count", "", length},
    {"d", "default_value boolean", default_value},
    {"default", "default_value boolean", default_value},
    {"dictsort", "case_sensitive by reverse", dictsort},
    {"first", "", [](const Value& v, const Arguments&) { return follow(to_list(v), Value::integer(0)); }},
    {"float", "default", to_float},
    {"format", "*", format_filter},
    {"from_json", "", [](const Value& v, const Arguments&) { return from_json_text(v.as_view()); }},
    {"indent", "width first blank", indent},
    {"int", "default", to_integer},
    {"items", "", items},
    {"join", "d attribute", join},
    {"last", "", [](const Value& v, const Arguments&) { return follow(to_list(v), Value::integer(-1)); }},
    {"length", "", length},
    {"list", "", [](const Value& v, const Arguments&) { return Value::list(to_list(v).items()); }},
    {"lower", "", [](const Value& v, const Arguments&) { return apply_method("lower", to_string(v), {}); }},
    {"map", "*", map},
    {"max", "case_sensitive attribute", extreme<true>},
    {"min", "case_sensitive attribute", extreme<false>},
    {"reject", "*", select<false, false>},
    {"rejectattr", "*", select<false, true>},
    {"replace", "old new count", replace_filter},
    {"reverse", "", reverse},
    {"safe", "", stringify},
    {"select", "*", select<true, false>},
    {"selectattr", "*", select<true, true>},
    {"sort", "reverse case_sensitive attribute",
     [](const Value& v, const Arguments& a) { return sorted(v, a[0].is_true(), a[1], a[2]); }},
    {"string", "", stringify},
    {"sum", "attribute start", sum},
    {"title", "", title},
    {"tojson", "ensure_ascii indent separators sort_keys", tojson},
    {"trim", "chars", [](const Value& v, const Arguments& a) { return apply_method("strip", to_string(v), {a[0]}); }},
    {"unique", "case_sensitive attribute", unique},
    {"upper", "", [](const Value& v, const Arguments&) { return apply_method("upper", to_string(v), {}); }},
};

}  // namespace

Builtins filters() { return kFilters; }

}  // namespace stoker::jinja
