#include <utf8proc.h>

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/format.h"
#include "worker/text/jinja/print.h"
#include "worker/text/jinja/strings.h"
#include "worker/text/utf8.h"

namespace stoker::jinja {
namespace {

using Type = Value::Type;

// The text of a string that is about to be read through.
const MarkedText& scanned(const Value& value) {
  Budget::charge(value.as_text().size());
  return value.as_text();
}

// A count such as maxsplit, where a negative one means no limit.
uint64_t limit_of(const Value& count) { return count.is_defined() ? count.as_integer() : -1; }

template <bool kLeft, bool kRight>
Value strip(const Value& subject, const Arguments& arguments) {
  const Value& characters = arguments[0];
  const auto strips = [&](char32_t code) {
    return characters.is_absent() ? is_space(code)
                                  : find_text(scanned(characters).view(), to_utf8(code)) != std::string_view::npos;
  };
  const std::string_view text = scanned(subject).view();
  const size_t begin = kLeft ? skip_forward(text, 0, strips) : 0;
  const size_t end = kRight ? skip_backward(text, text.size(), begin, strips) : text.size();
  return Value::string(subject.as_text().slice(begin, end));
}

Items split_at_spaces(const MarkedText& text, uint64_t most_cuts) {
  Items parts;
  for (size_t begin = skip_forward(text.view(), 0, is_space); begin < text.size();) {
    const size_t end = parts.size() < most_cuts ? skip_forward(text.view(), begin, std::not_fn(is_space)) : text.size();
    parts.push_back(Value::string(text.slice(begin, end)));
    begin = skip_forward(text.view(), end, is_space);
  }
  return parts;
}

Items split_at(const MarkedText& text, std::string_view separator, uint64_t most_cuts) {
  if (separator.empty()) fail_input("searching for an empty string is not supported");
  Items parts;
  size_t begin = 0;
  for (size_t end = 0;
       parts.size() < most_cuts && (end = find_text(text.view(), separator, begin)) != std::string_view::npos;) {
    parts.push_back(Value::string(text.slice(begin, end)));
    begin = end + separator.size();
  }
  parts.push_back(Value::string(text.slice(begin, text.size())));
  return parts;
}

Value split(const Value& subject, const Arguments& arguments) {
  const uint64_t most_cuts = limit_of(arguments[1]);
  if (arguments[0].is_absent()) return Value::list(split_at_spaces(scanned(subject), most_cuts));
  return Value::list(split_at(scanned(subject), arguments[0].as_view(), most_cuts));
}

Value split_lines(const Value& subject, const Arguments& /*arguments*/) {
  const auto within_line = [](char32_t code) {
    return (code < '\n' || code > '\r') && (code < 0x1C || code > 0x1E) && code != 0x85 && code != 0x2028 &&
           code != 0x2029;
  };
  const MarkedText& text = scanned(subject);
  Items lines;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = skip_forward(text.view(), begin, within_line);
    lines.push_back(Value::string(text.slice(begin, end)));
    if (end == text.size()) break;
    begin = end + (text.view().substr(end).starts_with("\r\n") ? 2 : character_at(text.view(), end).bytes);
  }
  return Value::list(std::move(lines));
}

Value joined(const Items& parts, const Value& separator) {
  MarkedText text;
  for (const Value& part : parts) {
    if (&part != parts.data()) text.append(scanned(separator));
    text.append(scanned(part));
  }
  return Value::string(std::move(text));
}

Value replace(const Value& subject, const Arguments& arguments) {
  return joined(split_at(scanned(subject), arguments[0].as_view(), limit_of(arguments[2])), arguments[1]);
}

template <bool kAtStart>
Value has_affix(const Value& subject, const Arguments& arguments) {
  const std::string_view text = subject.as_view();
  const auto fits = [&](const Value& affix) {
    return kAtStart ? text.starts_with(scanned(affix).view()) : text.ends_with(scanned(affix).view());
  };
  return Value::boolean(arguments[0].has_items() ? std::ranges::any_of(arguments[0].items(), fits)
                                                 : fits(arguments[0]));
}

Value find(const Value& subject, const Arguments& arguments) {
  const std::string_view text = scanned(subject).view();
  const size_t offset = find_text(text, arguments[0].as_view());
  return Value::integer(
      offset == std::string_view::npos ? -1 : static_cast<int64_t>(count_characters(text.substr(0, offset))));
}

Value count(const Value& subject, const Arguments& arguments) {
  if (subject.has_items()) {
    return Value::integer(std::ranges::count_if(subject.items(), std::bind_front(equal, std::cref(arguments[0]))));
  }
  return Value::integer(std::ssize(split_at(scanned(subject), arguments[0].as_view(), UINT64_MAX)) - 1);
}

template <bool (*kStartsWord)(char32_t)>
Value capitalized(const Value& subject, const Arguments& /*arguments*/) {
  return Value::string(capitalize_words(subject.as_text(), kStartsWord));
}

bool always(char32_t /*code*/) { return true; }
bool never(char32_t /*code*/) { return false; }

bool has_no_case(char32_t code) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LT;
}

template <typename Pick>
Value each_member(const Value& dict, const Pick& pick) {
  Items items;
  for (const auto& member : dict.members()) items.push_back(std::invoke(pick, member));
  return Value::list(std::move(items));
}

Value pairs(const Value& dict, const Arguments& /*arguments*/) {
  return each_member(dict, [](const auto& member) { return Value::list({member.first, member.second}, Type::kTuple); });
}

Value get(const Value& dict, const Arguments& arguments) {
  return dict.find(arguments[0]).value_or(arguments.positional.size() > 1 ? arguments[1] : Value::none());
}

Value append(const Value& list, const Arguments& item) {
  list.append(item[0]);
  return Value::none();
}

constexpr Builtin kMethods[] = {
    {"append", "object", append},
    {"format", "*", format_braces},
    {"strip", "chars", strip<true, true>},
    {"lstrip", "chars", strip<true, false>},
    {"rstrip", "chars", strip<false, true>},
    {"split", "sep maxsplit", split},
    {"splitlines", "", split_lines},
    {"join", "iterable",
     [](const Value& text, const Arguments& parts) { return joined(to_list(parts[0]).items(), text); }},
    {"replace", "old new count", replace},
    {"startswith", "prefix", has_affix<true>},
    {"endswith", "suffix", has_affix<false>},
    {"find", "sub", find},
    {"count", "sub", count},
    {"lower", "", [](const Value& text, const Arguments&) { return Value::string(lower_case(text.as_text())); }},
    {"upper", "", capitalized<always>},
    {"capitalize", "", capitalized<never>},
    {"title", "", capitalized<has_no_case>},
    {"items", "", pairs},
    {"keys", "", [](const Value& dict, const Arguments&) { return each_member(dict, &Members::value_type::first); }},
    {"values", "", [](const Value& dict, const Arguments&) { return each_member(dict, &Members::value_type::second); }},
    {"get", "key default", get},
};

}  // namespace

Builtins methods() { return kMethods; }

}  // namespace stoker::jinja
