#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "worker/text/jinja/lexer.h"
#include "worker/text/jinja/syntax.h"

namespace stoker::jinja {

// Reads a template's lexemes, and parses the expressions among them. Failures are bad-input Errors that concern line().
class ExpressionParser {
 public:
  static constexpr int kMaxDepth = 200;

  explicit ExpressionParser(std::string_view source) : lexer_(source) {}

  int line() const { return line_; }
  const Lexeme& peek(size_t ahead = 0);
  Lexeme take();
  // These three concern names and symbols.
  bool at(std::string_view word, size_t ahead = 0);
  bool accept(std::string_view word);
  void expect(std::string_view word);
  std::string expect_name();

  ExpressionPtr parse_expression();
  // An expression, or a tuple without parentheses. In a tag that `if` may continue, there are no conditionals.
  ExpressionPtr parse_tuple(bool with_conditionals = true);
  // The filter whose name comes next, and any that follow it.
  ExpressionPtr parse_filters(ExpressionPtr subject);

  ExpressionPtr constant(Value value);
  // Stands for a construct that Jinja has and this interpreter lacks, such as `the filter "wordwrap"`.
  ExpressionPtr unsupported(std::string_view construct);

 private:
  using Operands = std::vector<ExpressionPtr>;

  ExpressionPtr finish(Expression expression);
  ExpressionPtr apply(std::string_view name, Operands operands);
  ExpressionPtr apply(const Builtin& builtin, Expression call);
  ExpressionPtr apply(Builtins builtins, std::string_view name, std::string_view kind, Expression call);
  [[noreturn]] void fail_expecting(std::string_view what);

  ExpressionPtr parse_or();
  ExpressionPtr parse_and();
  ExpressionPtr parse_not();
  ExpressionPtr parse_comparison();
  ExpressionPtr parse_arithmetic(size_t level);
  ExpressionPtr parse_filtered();
  ExpressionPtr parse_test(ExpressionPtr subject);
  ExpressionPtr parse_signed();
  ExpressionPtr parse_postfix();
  ExpressionPtr parse_attribute(ExpressionPtr subject);
  ExpressionPtr parse_subscript(ExpressionPtr subject);
  ExpressionPtr parse_primary();
  ExpressionPtr parse_name();
  ExpressionPtr parse_number();
  ExpressionPtr parse_collection(std::string_view kind, std::string_view close);
  // Adds the arguments in parentheses, if such come next, to `operands`.
  Expression parse_arguments(Operands operands);

  Lexer lexer_;
  std::vector<Lexeme> ahead_;
  int line_ = 1;
  int depth_ = 0;
};

}  // namespace stoker::jinja
