#include "config/env_file.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace stoker {
namespace {

constexpr std::string_view kVariableLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-";

class EnvFileReader {
 public:
  explicit EnvFileReader(std::string_view text) : text_(text) {}

  std::map<std::string, std::string> read() {
    std::map<std::string, std::string> variables;
    for (skip(" \t\n"); at_ < text_.size(); skip(" \t\n")) {
      if (text_[at_] == '#') {
        rest_of_line();
        continue;
      }
      const std::string name = read_name();
      variables[name] = read_value();
    }
    return variables;
  }

 private:
  [[noreturn]] void refuse(std::string_view reason) const {
    fail_input("line {} {}", 1 + std::ranges::count(text_.substr(0, at_), '\n'), reason);
  }

  std::string_view up_to(size_t end) {
    const std::string_view part = text_.substr(at_, end - at_);
    at_ += part.size();
    return part;
  }
  std::string_view skip(std::string_view letters) { return up_to(text_.find_first_not_of(letters, at_)); }
  std::string_view rest_of_line() { return up_to(text_.find('\n', at_)); }
  bool next_is(char letter) const { return at_ < text_.size() && text_[at_] == letter; }

  std::string read_name() {
    std::string_view name = skip(kVariableLetters);
    skip(" \t");
    if (name == "export" && !next_is('=')) name = skip(kVariableLetters);
    skip(" \t");
    if (name.empty() || !next_is('=')) refuse("is not NAME=VALUE");
    ++at_;
    return std::string(name);
  }

  std::string read_value() {
    const bool spaced = !skip(" \t").empty();
    if (!next_is('"') && !next_is('\'')) {
      const std::string_view line = rest_of_line();
      if (spaced && line.starts_with('#')) return "";
      return std::string(trim(line.substr(0, std::min(line.find(" #"), line.find("\t#")))));
    }
    const std::string value = read_quoted();
    const std::string_view rest = trim(rest_of_line());
    if (!rest.empty() && !rest.starts_with('#')) refuse("goes on after its closing quote");
    return value;
  }

  std::string read_quoted() {
    constexpr std::string_view kEscaped = "nrt\"\\$";
    constexpr std::string_view kMeant = "\n\r\t\"\\$";
    const char quote = text_[at_];
    std::string value;
    for (size_t i = at_ + 1; i < text_.size(); ++i) {
      if (text_[i] == quote) {
        at_ = i + 1;
        return value;
      }
      const bool escapes = quote == '"' && text_[i] == '\\' && i + 1 < text_.size();
      const size_t escape = escapes ? kEscaped.find(text_[i + 1]) : std::string_view::npos;
      if (escape != std::string_view::npos) ++i;
      value += escape != std::string_view::npos ? kMeant[escape] : text_[i];
    }
    refuse("opens a quote that is never closed");
  }

  std::string_view text_;
  size_t at_ = 0;
};

}  // namespace

std::map<std::string, std::string> parse_env_file(std::string_view text) {
  if (text.find('\0') != std::string_view::npos) fail_input("it holds a NUL, as UTF-16 does; save it as UTF-8");
  std::string lines(text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text);
  if (lines.find('\n') == std::string::npos) std::ranges::replace(lines, '\r', '\n');
  std::erase(lines, '\r');
  return EnvFileReader(lines).read();
}

}  // namespace stoker
