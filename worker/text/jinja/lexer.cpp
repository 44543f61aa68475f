#include "worker/text/jinja/lexer.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "worker/text/jinja/strings.h"
#include "worker/text/utf8.h"

namespace stoker::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool is_digit(char32_t code) { return code >= '0' && code <= '9'; }

bool is_name_character(char32_t code) {
  return is_digit(code) || code == '_' || (code >= 'a' && code <= 'z') || (code >= 'A' && code <= 'Z');
}

// Zero past the end.
char byte_at(std::string_view text, size_t offset) { return offset < text.size() ? text[offset] : '\0'; }

size_t find_tag(std::string_view text) {
  for (size_t at = text.find('{'); at != kNowhere; at = text.find('{', at + 1)) {
    if (const char second = byte_at(text, at + 1); second == '{' || second == '%' || second == '#') return at;
  }
  return text.size();
}

// The length of the tag `{% name %}` at the start of `text`, with any signs and white space, or zero.
size_t bare_tag_bytes(std::string_view text, std::string_view name) {
  const auto after_sign = [text](size_t at) {
    return byte_at(text, at) == '-' || byte_at(text, at) == '+' ? at + 1 : at;
  };
  if (!text.starts_with("{%")) return 0;
  const size_t name_at = skip_forward(text, after_sign(2), is_space);
  if (!text.substr(name_at).starts_with(name)) return 0;
  const size_t end_at = after_sign(skip_forward(text, name_at + name.size(), is_space));
  return text.substr(end_at).starts_with("%}") ? end_at + 2 : 0;
}

}  // namespace

Lexer::Lexer(std::string_view source) {
  if (!is_utf8(source)) fail_input("it is not UTF-8");
  for (size_t at = 0; at < source.size(); ++at) {
    if (!source.substr(at).starts_with("\r\n")) source_ += source[at] == '\r' ? '\n' : source[at];
  }
  if (source_.ends_with('\n')) source_.pop_back();
}

Lexeme Lexer::next() { return tag_end_.empty() ? next_outside_tag() : next_inside_tag(); }

std::string_view Lexer::take(size_t bytes) {
  const std::string_view taken = rest().substr(0, bytes);
  offset_ += taken.size();
  line_ += static_cast<int>(std::ranges::count(taken, '\n'));
  return taken;
}

void Lexer::skip_space() { take(skip_forward(rest(), 0, is_space)); }

Lexeme Lexer::next_outside_tag() {
  while (true) {
    const int line = line_;
    if (const std::string_view text = take_text(find_tag(rest())); !text.empty())
      return {Lexeme::Kind::kText, std::string(text), line};
    if (bare_tag_bytes(rest(), "raw") > 0) return {Lexeme::Kind::kText, std::string(take_raw()), line};
    if (rest().empty()) return {Lexeme::Kind::kEnd, "", line_};
    const std::string_view opening = take(2);
    if (rest().starts_with('-') || rest().starts_with('+')) take(1);
    if (opening != "{#") {
      tag_end_ = opening == "{{" ? "}}" : "%}";
      return {Lexeme::Kind::kSymbol, std::string(opening), line_};
    }
    skip_comment();
  }
}

// The text up to a tag that is `bytes` away, less the white space that the tag removes.
std::string_view Lexer::take_text(size_t bytes) {
  const bool starts_line = offset_ == 0 || source_[offset_ - 1] == '\n';
  const std::string_view text = take(bytes);
  if (rest().empty()) return text;
  const char sign = byte_at(rest(), 2);
  const size_t content_end = skip_backward(text, text.size(), 0, is_space);
  if (sign == '-') return text.substr(0, content_end);
  if (sign == '+' || rest().starts_with("{{")) return text;
  const size_t last_line = text.rfind('\n') + 1;
  return content_end <= last_line && (last_line > 0 || starts_line) ? text.substr(0, last_line) : text;
}

std::string_view Lexer::take_raw() {
  const auto take_tag = [this](std::string_view name, bool trims_line_end) {
    const std::string_view tag = take(bare_tag_bytes(rest(), name));
    skip_after_tag(tag[tag.size() - 3], trims_line_end);
  };
  take_tag("raw", false);
  size_t end = rest().find("{%");
  while (end != kNowhere && bare_tag_bytes(rest().substr(end), "endraw") == 0) end = rest().find("{%", end + 1);
  if (end == kNowhere) fail_input("a raw block does not end");
  const std::string_view text = take_text(end);
  take_tag("endraw", true);
  return text;
}

void Lexer::skip_comment() {
  const size_t end = rest().find("#}");
  if (end == kNowhere) fail_input("a comment does not end");
  const char sign = end > 0 ? rest()[end - 1] : '\0';
  take(end + 2);
  skip_after_tag(sign, true);
}

void Lexer::skip_after_tag(char sign, bool is_block) {
  if (sign == '-') {
    skip_space();
  } else if (is_block && sign != '+' && rest().starts_with('\n')) {
    take(1);
  }
}

Lexeme Lexer::next_inside_tag() {
  skip_space();
  if (rest().empty()) return {Lexeme::Kind::kEnd, "", line_};
  const char first = rest()[0];
  const bool is_block = tag_end_ == "%}";
  const size_t sign_bytes = first == '-' || (first == '+' && is_block) ? 1 : 0;
  if (open_braces_ == 0 && rest().substr(sign_bytes).starts_with(tag_end_)) {
    Lexeme end{Lexeme::Kind::kSymbol, std::string(tag_end_), line_};
    take(sign_bytes + tag_end_.size());
    skip_after_tag(first, is_block);
    tag_end_ = {};
    return end;
  }
  if (is_digit(first)) return take_number();
  if (first == '"' || first == '\'') return take_string();
  if (!is_name_character(first)) return take_symbol();
  return {Lexeme::Kind::kName, std::string(take(skip_forward(rest(), 0, is_name_character))), line_};
}

Lexeme Lexer::take_number() {
  const std::string_view text = rest();
  const size_t integer_end = skip_forward(text, 0, is_digit);
  size_t end = integer_end;
  if (source_[offset_ - 1] != '.') {  // `rows.0.1` is two look-ups
    if (byte_at(text, end) == '.' && is_digit(byte_at(text, end + 1))) end = skip_forward(text, end + 1, is_digit);
    const size_t exponent = end + (byte_at(text, end + 1) == '-' || byte_at(text, end + 1) == '+' ? 2 : 1);
    if ((byte_at(text, end) == 'e' || byte_at(text, end) == 'E') && is_digit(byte_at(text, exponent))) {
      end = skip_forward(text, exponent, is_digit);
    }
  }
  return {end == integer_end ? Lexeme::Kind::kInteger : Lexeme::Kind::kFloat, std::string(take(end)), line_};
}

Lexeme Lexer::take_string() {
  Lexeme string{Lexeme::Kind::kString, "", line_};
  const std::string_view quote = take(1);
  while (!rest().empty()) {
    const std::string_view next = take(1);
    if (next == quote) return string;
    string.text += next == "\\" ? take_escape() : std::string(next);
  }
  fail_input("the string that starts in line {} does not end", string.line);
}

std::string Lexer::take_escape() {
  constexpr std::string_view kLetters = "\\'\"abfnrtv";
  constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
  const std::string_view letter = take(1);
  if (letter.empty() || letter == "\n") return {};
  if (const size_t index = kLetters.find(letter); index != kNowhere) return {kMeanings[index]};
  if (letter == "N" || is_digit(letter[0])) fail_input("the escape \\{} is not supported", letter);
  const size_t length = letter == "x" ? 2 : letter == "u" ? 4 : letter == "U" ? 8 : 0;
  if (length == 0) return "\\" + std::string(letter);

  const std::string_view digits = take(length);
  const uint32_t code = whole_number<uint32_t>(digits, 16).value_or(UINT32_MAX);
  if (digits.size() != length || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
    fail_input("a \\{} escape does not name a character", letter);
  }
  return to_utf8(code);
}

Lexeme Lexer::take_symbol() {
  for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
    if (rest().starts_with(symbol)) return {Lexeme::Kind::kSymbol, std::string(take(2)), line_};
  }
  const std::string_view symbol = take(character_at(rest(), 0).bytes);
  if (symbol == "{") ++open_braces_;
  if (symbol == "}") --open_braces_;
  return {Lexeme::Kind::kSymbol, one_line(symbol), line_};
}

}  // namespace stoker::jinja
