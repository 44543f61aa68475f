#pragma once

#include <optional>
#include <string>
#include <string_view>

// JSON as a model wrote it. Parsing it and printing it again would round its numbers and reject what other parsers
// take, so it is checked and cut as text.

namespace stoker {

// Follows JSON byte by byte.
class JsonPlace {
 public:
  void step(char byte);

  bool in_string() const { return in_string_; }
  bool after_backslash() const { return after_backslash_; }
  int depth() const { return depth_; }

 private:
  bool in_string_ = false;
  bool after_backslash_ = false;
  int depth_ = 0;
};

// The text without the white space around it, if it is one JSON value. Raw control characters in its strings, which
// models write in code, are escaped.
std::optional<std::string> checked_json(std::string_view text);

// The value of a member of checked JSON, which must outlive it. Empty if there is none, or the JSON is no object.
std::string_view member_of(std::string_view json, std::string_view plain_key);

}  // namespace stoker
