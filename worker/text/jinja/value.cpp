#include "worker/text/jinja/value.h"

#include <algorithm>
#include <array>
#include <bit>

#include "base/error.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/utf8.h"

namespace stoker::jinja {
namespace {

using Type = Value::Type;

// Printing, comparing and freeing a value all recurse.
constexpr int kMaxDepth = 200;

// Nothing that is inside a list, tuple or dict can change, which rules out cycles and keeps the depths true.
void refuse_namespace(const Value& inner) {
  if (inner.is(Type::kNamespace)) fail_input("a namespace inside another value is not supported");
}

size_t position_of(const Members& members, const Value& key) {
  return std::ranges::find_if(members, [&](const auto& member) { return equal(member.first, key); }) - members.begin();
}

bool equal_dicts(const Value& left, const Value& right) {
  return left.members().size() == right.members().size() &&
         std::ranges::all_of(left.members(), [&](const auto& member) {
           const std::optional<Value> other = right.find(member.first);
           return other && equal(member.second, *other);
         });
}

}  // namespace

struct Value::Container {
  Items items;
  Members members;
  int depth = 0;  // of the containers inside it
  bool is_inside_another = false;
};

// Out of line: inlined at every use, they make the interpreter slow to compile.
Value::Value(const Value& other) = default;
Value::Value(Value&& other) noexcept = default;
Value& Value::operator=(const Value& other) = default;
Value& Value::operator=(Value&& other) noexcept = default;
Value::~Value() = default;

Value::Value(Type type, int64_t bits, std::shared_ptr<void> contents)
    : type_(type), bits_(bits), contents_(std::move(contents)) {}

Value Value::none() { return {Type::kNone, 0}; }
Value Value::boolean(bool value) { return {Type::kBool, value ? 1 : 0}; }
Value Value::integer(int64_t value) { return {Type::kInteger, value}; }
Value Value::huge_integer(uint64_t value) { return {Type::kHugeInteger, std::bit_cast<int64_t>(value)}; }
Value Value::real(double value) { return {Type::kFloat, std::bit_cast<int64_t>(value)}; }
Value Value::function(const Statement* macro) { return {Type::kFunction, reinterpret_cast<intptr_t>(macro)}; }
Value Value::string(std::string_view text) { return string(MarkedText(text)); }

Value Value::string(MarkedText text) {
  Budget::charge(Budget::kItem + text.size());
  return {Type::kString, 0, std::make_shared<MarkedText>(std::move(text))};
}

Value Value::list(Items items, Type type) {
  Budget::charge(items.size() + 1, Budget::kItem);
  Value list(type, 0, std::make_shared<Container>(Container{.items = std::move(items)}));
  for (const Value& item : list.items()) list.hold(item);
  return list;
}

Value Value::dict(Members members, Type type) {
  Budget::charge(2 * members.size() + 1, Budget::kItem);
  Value dict(type, 0, std::make_shared<Container>(Container{.members = std::move(members)}));
  for (const auto& [key, value] : dict.members()) {
    dict.hold(key);
    if (type == Type::kNamespace) {
      refuse_namespace(value);
    } else {
      dict.hold(value);
    }
  }
  return dict;
}

Value Value::loop(const Value& list, size_t index) {
  Value loop = list;
  loop.type_ = Type::kLoop;
  loop.bits_ = static_cast<int64_t>(index);
  return loop;
}

std::string_view Value::type_name() const {
  constexpr std::array kNames = {"an undefined value",
                                 "none",
                                 "a boolean",
                                 "an integer",
                                 "a huge integer",
                                 "a float",
                                 "a string",
                                 "a list",
                                 "a tuple",
                                 "a generator",
                                 "a mapping",
                                 "a namespace",
                                 "a loop",
                                 "a function"};
  static_assert(kNames.size() == static_cast<size_t>(Type::kFunction) + 1);
  return kNames[static_cast<size_t>(type_)];
}

bool Value::is_true() const {
  if (is_number()) return as_number() != 0;
  if (is(Type::kString)) return !as_text().empty();
  if (is(Type::kList) || is(Type::kTuple)) return !items().empty();
  if (is(Type::kDict)) return !members().empty();
  return !is_absent();
}

bool Value::is_same(const Value& other) const {
  return type_ == other.type_ && bits_ == other.bits_ && contents_ == other.contents_;
}

int64_t Value::as_integer() const {
  require(is_integer(), "an integer");
  return bits_;
}

uint64_t Value::as_huge_integer() const {
  require(is(Type::kHugeInteger), "a huge integer");
  return std::bit_cast<uint64_t>(bits_);
}

double Value::as_number() const {
  require(is_number(), "a number");
  if (is(Type::kHugeInteger)) return static_cast<double>(as_huge_integer());
  return is(Type::kFloat) ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

const MarkedText& Value::as_text() const {
  require(is(Type::kString), "a string");
  return *static_cast<const MarkedText*>(contents_.get());
}

const Items& Value::items() const {
  require(has_items() || is(Type::kLoop), "a list");
  return container().items;
}

const Members& Value::members() const {
  require(is(Type::kDict) || is(Type::kNamespace), "a mapping");
  return container().members;
}

size_t Value::loop_index() const {
  require(is(Type::kLoop), "a loop");
  return bits_;
}

const Statement* Value::macro() const {
  return is(Type::kFunction) ? reinterpret_cast<const Statement*>(bits_) : nullptr;
}

std::optional<Value> Value::find(const Value& key) const {
  const size_t position = position_of(members(), key);
  if (position == members().size()) return std::nullopt;
  return members()[position].second;
}

void Value::assign(const Value& key, Value value) const {
  require(is(Type::kNamespace), "a namespace");
  refuse_namespace(value);
  put(container().members, key, std::move(value));
}

void Value::append(Value item) const {
  require(is(Type::kList), "a list");
  Budget::charge(Budget::kItem);
  hold(item);
  if (container().is_inside_another) fail_input("appending to a list that is inside another value is not supported");
  container().items.push_back(std::move(item));
}

Value::Container& Value::container() const { return *static_cast<Container*>(contents_.get()); }

void Value::require(bool satisfied, std::string_view wanted) const {
  if (!satisfied) fail_input("expected {}, not {}", wanted, type_name());
}

void Value::hold(const Value& inner) const {
  refuse_namespace(inner);
  if (!inner.contents_ || inner.is(Type::kString)) return;
  Container& held = inner.container();
  if (held.depth >= kMaxDepth) fail_input("a value nests deeper than {} levels", kMaxDepth);
  held.is_inside_another = true;
  container().depth = std::max(container().depth, held.depth + 1);
}

bool equal(const Value& left, const Value& right) {
  Budget::charge(4);
  if (left.is_integer() && right.is_integer()) return left.as_integer() == right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_number() == right.as_number();
  if (left.type() != right.type()) return false;
  if (left.is(Type::kString)) {
    if (left.as_text().size() != right.as_text().size()) return false;
    Budget::charge(left.as_text().size());
    return left.as_view() == right.as_view();
  }
  if (left.has_items()) return std::ranges::equal(left.items(), right.items(), equal);
  if (left.is(Type::kDict)) return equal_dicts(left, right);
  return left.is_absent();
}

bool less(const Value& left, const Value& right) {
  Budget::charge(4);
  if (left.is_integer() && right.is_integer()) return left.as_integer() < right.as_integer();
  if (left.is_number() && right.is_number()) return left.as_number() < right.as_number();
  if (left.is(Type::kString) && right.is(Type::kString)) {
    Budget::charge(std::min(left.as_text().size(), right.as_text().size()));
    return left.as_view() < right.as_view();
  }
  if (!left.has_items() || left.type() != right.type()) {
    fail_input("cannot compare {} with {}", left.type_name(), right.type_name());
  }
  const auto [first, second] = std::ranges::mismatch(left.items(), right.items(), equal);
  return second != right.items().end() && (first == left.items().end() || less(*first, *second));
}

void put(Members& members, const Value& key, Value value) {
  const size_t position = position_of(members, key);
  if (position == members.size()) members.emplace_back(key, Value());
  members[position].second = std::move(value);
}

Value to_list(const Value& value) {
  if (value.has_items()) {
    Budget::charge(value.items().size());
    return value;
  }
  Items items;
  if (value.is(Type::kDict)) {
    for (const auto& member : value.members()) items.push_back(member.first);
  } else if (value.is(Type::kString)) {
    const MarkedText& text = value.as_text();
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      end = begin + character_at(text.view(), begin).bytes;
      items.push_back(Value::string(text.slice(begin, end)));
    }
  } else if (value.is_defined()) {
    fail_input("cannot iterate over {}", value.type_name());
  }
  return Value::list(std::move(items));
}

}  // namespace stoker::jinja
