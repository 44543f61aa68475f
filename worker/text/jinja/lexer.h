#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace stoker::jinja {

struct Lexeme {
  enum class Kind : uint8_t { kEnd, kText, kName, kString, kInteger, kFloat, kSymbol };

  Kind kind = Kind::kEnd;
  std::string text;  // a string's has its escapes resolved; "{{", "}}", "{%" and "%}" are symbols
  int line = 1;
};

// Cuts a template into lexemes as Jinja does with trim_blocks and lstrip_blocks. Failures are bad-input Errors.
class Lexer {
 public:
  explicit Lexer(std::string_view source);

  Lexeme next();
  int line() const { return line_; }

 private:
  std::string_view rest() const { return std::string_view(source_).substr(offset_); }
  std::string_view take(size_t bytes);
  void skip_space();

  Lexeme next_outside_tag();
  std::string_view take_text(size_t bytes);
  std::string_view take_raw();
  void skip_comment();
  void skip_after_tag(char sign, bool is_block);

  Lexeme next_inside_tag();
  Lexeme take_number();
  Lexeme take_string();
  std::string take_escape();
  Lexeme take_symbol();

  std::string source_;
  size_t offset_ = 0;
  int line_ = 1;
  std::string_view tag_end_;  // empty outside a tag
  int open_braces_ = 0;
};

}  // namespace stoker::jinja
