#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "worker/text/marked_text.h"

namespace stoker::jinja {

class Value;
struct Statement;

using Items = std::vector<Value>;
using Members = std::vector<std::pair<Value, Value>>;

// A value in a template, with the behaviour of its Python type. Copies are cheap and share their contents, which never
// change, except through assign() and append(). Making one is charged to the Budget. Misuse throws a bad-input Error.
class Value {
 public:
  enum class Type : uint8_t {
    kUndefined,
    kNone,
    kBool,
    kInteger,
    kHugeInteger,  // from 2^63 up, as the bounds in tool schemas can be; prints exactly, computes as a float
    kFloat,
    kString,
    kList,
    kTuple,
    kGenerator,  // what map() and select() give: a list that is true even when empty
    kDict,
    kNamespace,
    kLoop,
    kFunction,
  };

  Value() = default;  // undefined
  Value(const Value& other);
  Value(Value&& other) noexcept;
  Value& operator=(const Value& other);
  Value& operator=(Value&& other) noexcept;
  ~Value();

  static Value none();
  static Value boolean(bool value);
  static Value integer(int64_t value);
  static Value huge_integer(uint64_t value);
  static Value real(double value);
  static Value string(MarkedText text);
  static Value string(std::string_view text);
  static Value list(Items items, Type type = Type::kList);
  static Value dict(Members members, Type type = Type::kDict);  // the keys must differ
  static Value loop(const Value& list, size_t index);           // the `loop` variable at one item of `list`
  static Value function(const Statement* macro);                // null for one that is built in

  Type type() const { return type_; }
  std::string_view type_name() const;
  bool is(Type type) const { return type_ == type; }
  bool is_defined() const { return !is(Type::kUndefined); }
  bool is_absent() const { return type_ <= Type::kNone; }  // undefined or none
  bool is_integer() const { return is(Type::kBool) || is(Type::kInteger); }
  bool is_number() const { return type_ >= Type::kBool && type_ <= Type::kFloat; }
  bool has_items() const { return type_ >= Type::kList && type_ <= Type::kGenerator; }
  bool is_true() const;
  bool is_same(const Value& other) const;  // Python's `is`

  int64_t as_integer() const;
  uint64_t as_huge_integer() const;
  double as_number() const;
  const MarkedText& as_text() const;
  std::string_view as_view() const { return as_text().view(); }
  const Items& items() const;      // of a list, tuple, generator or loop
  const Members& members() const;  // of a dict or namespace
  size_t loop_index() const;
  const Statement* macro() const;  // null unless this is a macro

  // In a dict or namespace.
  std::optional<Value> find(const Value& key) const;
  // Changes a namespace, for all its copies.
  void assign(const Value& key, Value value) const;
  // Changes a list, for all its copies. The list must not be inside a list, tuple or dict.
  void append(Value item) const;

 private:
  struct Container;

  Value(Type type, int64_t bits, std::shared_ptr<void> contents = nullptr);
  void require(bool satisfied, std::string_view wanted) const;
  Container& container() const;
  void hold(const Value& inner) const;

  Type type_ = Type::kUndefined;
  int64_t bits_ = 0;  // a number, a loop's index or a macro's address
  std::shared_ptr<void> contents_;
};

bool equal(const Value& left, const Value& right);
bool less(const Value& left, const Value& right);

// Adds a member, or replaces the value of the one with that key.
void put(Members& members, const Value& key, Value value);

// What a for loop visits, as a list: items, a dict's keys, a string's characters, or nothing if undefined.
Value to_list(const Value& value);

}  // namespace stoker::jinja
