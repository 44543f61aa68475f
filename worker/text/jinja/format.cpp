#include "worker/text/jinja/format.h"

#include "base/error.h"
#include "base/text.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/print.h"
#include "worker/text/jinja/strings.h"

namespace stoker::jinja {
namespace {

// Copies the pattern, in which each of `signs` either is doubled or starts a field. `write_field(rest, out)` gets the
// text from a field's sign on, and returns the field's length.
template <typename WriteField>
Value fill_pattern(const Value& pattern, std::string_view signs, const WriteField& write_field) {
  const MarkedText& text = pattern.as_text();
  Budget::charge(text.size());
  MarkedText out;
  size_t done = 0;
  for (size_t at = 0; (at = text.view().find_first_of(signs, done)) != std::string_view::npos;) {
    const std::string_view rest = text.view().substr(at);
    const bool doubled = rest.size() > 1 && rest[1] == rest[0];
    out.append(text, done, doubled ? at + 1 : at);
    done = at + (doubled ? 2 : write_field(rest, out));
  }
  out.append(text, done, text.size());
  return Value::string(std::move(out));
}

[[noreturn]] void refuse_field(std::string_view rest) {
  fail_input("the format field at \"{}\" is not supported", one_line(formatted("{:.8}", rest)));
}

const Value& value_at(const Items& values, size_t index) {
  if (index >= values.size()) fail_input("a format has more fields than values");
  return values[index];
}

Value value_named(const Value& values, std::string_view name) {
  const std::optional<Value> value = values.find(Value::string(name));
  if (!value) fail_input("a format has no value for \"{}\"", one_line(name));
  return *value;
}

}  // namespace

Value format_percent(const Value& pattern, const Value& values) {
  const Items listed = values.is(Value::Type::kTuple) ? values.items() : Items{values};
  size_t used = 0;
  Value result = fill_pattern(pattern, "%", [&](std::string_view rest, MarkedText& out) -> size_t {
    const size_t name_end = rest.starts_with("%(") ? rest.find(')') : 0;
    if (name_end == std::string_view::npos) refuse_field(rest);
    const Value value = name_end > 0 ? value_named(values, rest.substr(2, name_end - 2)) : value_at(listed, used++);
    const std::string_view kind = rest.substr(name_end + 1, 3);
    if (kind.starts_with('s')) {
      print(value, out);
    } else if (kind.starts_with('d')) {
      print(invoke(find_builtin(filters(), "int", "filter"),
                   value.is_integer() ? value : Value::real(value.as_number()), {}),
            out);
    } else if (kind.starts_with('f')) {
      print(Value::string(formatted("{:f}", value.as_number())), out);
    } else if (kind.size() == 3 && kind[0] == '.' && kind[1] >= '0' && kind[1] <= '9' && kind[2] == 'f') {
      print(Value::string(formatted("{:.{}f}", value.as_number(), kind[1] - '0')), out);
      return name_end + 4;
    } else {
      refuse_field(rest);
    }
    return name_end + 2;
  });
  if (used < listed.size() && !values.is(Value::Type::kDict)) fail_input("a format has more values than fields");
  return result;
}

Value format_braces(const Value& pattern, const Arguments& arguments) {
  const Value named = Value::dict(arguments.named);
  size_t used = 0;
  return fill_pattern(pattern, "{}", [&](std::string_view rest, MarkedText& out) {
    const size_t end = rest.find_first_of("}:!.[");
    if (end == 0 || end == std::string_view::npos || rest[end] != '}') refuse_field(rest);
    const std::string_view name = rest.substr(1, end - 1);
    const std::optional<size_t> index = name.empty() ? used++ : whole_number<size_t>(name);
    print(index ? value_at(arguments.positional, *index) : value_named(named, name), out);
    return end + 1;
  });
}

}  // namespace stoker::jinja
