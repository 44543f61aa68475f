#include "worker/text/jinja/parser.h"

#include <algorithm>
#include <array>
#include <initializer_list>
#include <utility>

#include "base/error.h"
#include "worker/text/jinja/expression_parser.h"

namespace stoker::jinja {
namespace {

constexpr std::array kContinuingTags = {"elif",   "else",     "endif",     "endfor",
                                        "endset", "endmacro", "endfilter", "endgeneration"};

class StatementParser {
 public:
  explicit StatementParser(ExpressionParser& input) : in_(input) {}

  // Parses up to the tag that starts with one of `ends`, and leaves that name as the next lexeme. With no `ends`,
  // parses the rest of the template.
  Block parse_block(std::initializer_list<std::string_view> ends) {
    const Nesting nesting(depth_, ExpressionParser::kMaxDepth);
    Block block;
    while (in_.peek().kind != Lexeme::Kind::kEnd) {
      const Lexeme first = in_.take();
      if (first.kind == Lexeme::Kind::kText) {
        block.push_back({.value = in_.constant(Value::string(first.text))});
      } else if (first.text == "{{") {
        block.push_back({.value = in_.parse_tuple()});
        in_.expect("}}");
      } else if (std::ranges::any_of(ends, [&](std::string_view end) { return in_.at(end); })) {
        return block;
      } else {
        block.push_back(parse_tag());
        in_.expect("%}");
      }
      block.back().line = first.line;
    }
    if (ends.size() > 0) in_.expect(*std::rbegin(ends));
    return block;
  }

 private:
  // What the statement being parsed stands in.
  enum class Scope : uint8_t { kTemplate, kLoop, kOther };

  // Like the functions that it calls, this stops before the last "%}" of the statement.
  Statement parse_tag() {
    const std::string tag = in_.expect_name();
    if (tag == "if") return parse_if();
    if (tag == "for") return parse_for();
    if (tag == "set") return parse_set();
    if (tag == "macro") return parse_macro();
    if (tag == "filter") return {.value = parse_capture(true, "endfilter")};
    if (tag == "generation") return {.value = parse_capture(false, "endgeneration")};
    if (tag == "break" || tag == "continue") {
      if (scope_ != Scope::kLoop) fail_input("\"{}\" is not directly inside a loop", tag);
      return {.kind = tag == "break" ? Statement::Kind::kBreak : Statement::Kind::kContinue};
    }
    if (std::ranges::count(kContinuingTags, tag) > 0) fail_input("\"{}\" is out of place", tag);
    while (!in_.at("%}") && in_.peek().kind != Lexeme::Kind::kEnd) in_.take();
    return {.value = in_.unsupported(formatted("the tag \"{}\"", tag))};
  }

  Block parse_body(Scope scope, std::initializer_list<std::string_view> ends) {
    in_.expect("%}");
    const Scope outer = std::exchange(scope_, scope);
    Block body = parse_block(ends);
    scope_ = outer;
    return body;
  }

  Statement parse_if() {
    const Nesting nesting(depth_, ExpressionParser::kMaxDepth);
    Statement statement{.kind = Statement::Kind::kIf, .line = in_.line(), .condition = in_.parse_tuple(false)};
    statement.body = parse_body(scope_, {"elif", "else", "endif"});
    if (in_.accept("elif")) {
      statement.otherwise.push_back(parse_if());
      return statement;
    }
    if (in_.accept("else")) statement.otherwise = parse_body(scope_, {"endif"});
    in_.expect("endif");
    return statement;
  }

  Statement parse_for() {
    Statement statement{.kind = Statement::Kind::kFor, .names = parse_targets()};
    in_.expect("in");
    statement.value = in_.parse_tuple(false);
    if (in_.accept("if")) statement.condition = in_.parse_expression();
    if (in_.accept("recursive")) statement.value = in_.unsupported("a recursive loop");
    statement.body = parse_body(Scope::kLoop, {"else", "endfor"});
    if (in_.accept("else")) statement.otherwise = parse_body(Scope::kOther, {"endfor"});
    in_.expect("endfor");
    return statement;
  }

  Statement parse_set() {
    Statement statement{.kind = Statement::Kind::kSet, .names = parse_targets()};
    if (statement.names.size() == 1 && in_.accept(".")) {
      statement.kind = Statement::Kind::kSetAttribute;
      statement.names.push_back(in_.expect_name());
    }
    statement.value = in_.accept("=") ? in_.parse_tuple() : parse_capture(in_.accept("|"), "endset");
    return statement;
  }

  Statement parse_macro() {
    Statement statement{.kind = Statement::Kind::kMacro, .names = {in_.expect_name()}};
    in_.expect("(");
    while (!in_.accept(")")) {
      statement.names.push_back(in_.expect_name());
      statement.defaults.push_back(in_.accept("=") ? in_.parse_expression() : nullptr);
      if (!in_.at(")")) in_.expect(",");
    }
    statement.body = parse_body(Scope::kOther, {"endmacro"});
    in_.expect("endmacro");
    if (scope_ != Scope::kTemplate) return {.value = in_.unsupported("a macro inside a loop, macro or block")};
    return statement;
  }

  // The filters come before the body in the source, but apply to it.
  ExpressionPtr parse_capture(bool has_filters, std::string_view end) {
    const auto capture =
        std::make_shared<Expression>(Expression{.kind = Expression::Kind::kCapture, .line = in_.line()});
    ExpressionPtr result = has_filters ? in_.parse_filters(capture) : capture;
    capture->body = std::make_shared<const Block>(parse_body(Scope::kOther, {end}));
    in_.expect(end);
    return result;
  }

  std::vector<std::string> parse_targets() {
    const bool in_parentheses = in_.accept("(");
    std::vector<std::string> names = {in_.expect_name()};
    while (in_.accept(",")) names.push_back(in_.expect_name());
    if (in_parentheses) in_.expect(")");
    return names;
  }

  ExpressionParser& in_;
  Scope scope_ = Scope::kTemplate;
  int depth_ = 0;
};

}  // namespace

Block parse(std::string_view source) {
  ExpressionParser input(source);
  try {
    return StatementParser(input).parse_block({});
  } catch (const Error& error) {
    fail_input("line {}: {}", input.line(), error.what());
  }
}

}  // namespace stoker::jinja
