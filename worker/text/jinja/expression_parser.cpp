#include "worker/text/jinja/expression_parser.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "worker/text/jinja/strings.h"

namespace stoker::jinja {
namespace {

using Kind = Expression::Kind;

// From the loosest to the tightest.
constexpr std::array<std::array<std::string_view, 4>, 4> kArithmetic = {
    {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}};
constexpr std::array<std::string_view, 7> kComparisons = {"==", "!=", "<", "<=", ">", ">=", "in"};

template <typename Number>
Number read_number(const std::string& text) {
  const std::optional<Number> number = whole_number<Number>(text);
  if (!number) fail_input("the number {} is out of range", text);
  return *number;
}

}  // namespace

const Lexeme& ExpressionParser::peek(size_t ahead) {
  while (ahead_.size() <= ahead) {
    try {
      ahead_.push_back(lexer_.next());
    } catch (const Error&) {
      line_ = lexer_.line();
      throw;
    }
  }
  return ahead_[ahead];
}

Lexeme ExpressionParser::take() {
  Lexeme lexeme = peek();
  ahead_.erase(ahead_.begin());
  line_ = lexeme.line;
  return lexeme;
}

bool ExpressionParser::at(std::string_view word, size_t ahead) {
  const Lexeme& lexeme = peek(ahead);
  return (lexeme.kind == Lexeme::Kind::kName || lexeme.kind == Lexeme::Kind::kSymbol) && lexeme.text == word;
}

bool ExpressionParser::accept(std::string_view word) {
  if (!at(word)) return false;
  take();
  return true;
}

void ExpressionParser::expect(std::string_view word) {
  if (!accept(word)) fail_expecting(formatted("\"{}\"", word));
}

std::string ExpressionParser::expect_name() {
  if (peek().kind != Lexeme::Kind::kName) fail_expecting("a name");
  return take().text;
}

void ExpressionParser::fail_expecting(std::string_view what) {
  const Lexeme found = take();
  if (found.kind == Lexeme::Kind::kEnd) fail_input("expected {}, but the template ends", what);
  if (found.kind == Lexeme::Kind::kString) fail_input("expected {}, not a string", what);
  fail_input("expected {}, not \"{}\"", what, found.text);
}

ExpressionPtr ExpressionParser::finish(Expression expression) {
  expression.line = line_;
  for (const ExpressionPtr& operand : expression.operands) {
    expression.height = std::max(expression.height, operand->height + 1);
  }
  if (expression.height > kMaxDepth) fail_input("an expression nests deeper than {} levels", kMaxDepth);
  return std::make_shared<const Expression>(std::move(expression));
}

ExpressionPtr ExpressionParser::constant(Value value) { return finish({.value = std::move(value)}); }

ExpressionPtr ExpressionParser::unsupported(std::string_view construct) {
  return finish({.kind = Kind::kUnsupported, .name = formatted("{} is not supported", construct)});
}

ExpressionPtr ExpressionParser::apply(std::string_view name, Operands operands) {
  return apply(find_builtin(operators(), name, "operator"), {.operands = std::move(operands)});
}

ExpressionPtr ExpressionParser::apply(Builtins builtins, std::string_view name, std::string_view kind,
                                      Expression call) {
  const auto found = std::ranges::find(builtins, name, &Builtin::name);
  return found == builtins.end() ? unsupported(formatted("the {} \"{}\"", kind, name)) : apply(*found, std::move(call));
}

ExpressionPtr ExpressionParser::apply(const Builtin& builtin, Expression call) {
  call.kind = Kind::kBuiltin;
  call.builtin = &builtin;
  return finish(std::move(call));
}

ExpressionPtr ExpressionParser::parse_tuple(bool with_conditionals) {
  const auto parse_item = [&] { return with_conditionals ? parse_expression() : parse_or(); };
  ExpressionPtr first = parse_item();
  if (!at(",")) return first;
  Operands operands = {constant({}), first};
  while (accept(",") && !at(")") && !at("%}") && !at("}}")) operands.push_back(parse_item());
  return apply("tuple", std::move(operands));
}

ExpressionPtr ExpressionParser::parse_expression() {
  const Nesting nesting(depth_, kMaxDepth);
  ExpressionPtr result = parse_or();
  while (accept("if")) {
    const ExpressionPtr condition = parse_or();
    const ExpressionPtr otherwise = accept("else") ? parse_expression() : constant({});
    result = finish({.kind = Kind::kConditional, .operands = {condition, result, otherwise}});
  }
  return result;
}

ExpressionPtr ExpressionParser::parse_or() {
  ExpressionPtr result = parse_and();
  while (accept("or")) result = finish({.kind = Kind::kOr, .operands = {result, parse_and()}});
  return result;
}

ExpressionPtr ExpressionParser::parse_and() {
  ExpressionPtr result = parse_not();
  while (accept("and")) result = finish({.kind = Kind::kAnd, .operands = {result, parse_not()}});
  return result;
}

ExpressionPtr ExpressionParser::parse_not() {
  const Nesting nesting(depth_, kMaxDepth);
  return accept("not") ? apply("not", {parse_not()}) : parse_comparison();
}

// a < b < c means a < b and b < c.
ExpressionPtr ExpressionParser::parse_comparison() {
  ExpressionPtr left = parse_arithmetic(0);
  ExpressionPtr chain;
  while (true) {
    const bool negated = at("not") && at("in", 1) && accept("not");
    const auto* name = std::ranges::find_if(kComparisons, [&](std::string_view word) { return accept(word); });
    if (name == kComparisons.end()) return chain ? chain : left;
    ExpressionPtr right = parse_arithmetic(0);
    ExpressionPtr link = apply(*name, {left, right});
    if (negated) link = apply("not", {link});
    chain = chain ? finish({.kind = Kind::kAnd, .operands = {chain, link}}) : link;
    left = std::move(right);
  }
}

ExpressionPtr ExpressionParser::parse_arithmetic(size_t level) {
  if (level == kArithmetic.size()) return parse_filtered();
  ExpressionPtr result = parse_arithmetic(level + 1);
  while (true) {
    const auto* name = std::ranges::find_if(kArithmetic[level], [&](std::string_view word) { return accept(word); });
    if (name == kArithmetic[level].end()) return result;
    result = apply(*name, {result, parse_arithmetic(level + 1)});
  }
}

ExpressionPtr ExpressionParser::parse_filtered() {
  ExpressionPtr result = parse_signed();
  while (at("|") || at("is")) result = take().text == "|" ? parse_filters(result) : parse_test(result);
  return result;
}

ExpressionPtr ExpressionParser::parse_filters(ExpressionPtr subject) {
  do {
    const std::string name = expect_name();
    subject = apply(filters(), name, "filter", parse_arguments({subject}));
  } while (accept("|"));
  return subject;
}

ExpressionPtr ExpressionParser::parse_test(ExpressionPtr subject) {
  const bool negated = accept("not");
  const std::string name = expect_name();
  Operands operands = {std::move(subject)};
  // One argument needs no parentheses.
  const bool ends = at("else") || at("or") || at("and") || at("if") || peek().kind == Lexeme::Kind::kSymbol;
  if (!ends || at("[") || at("{")) operands.push_back(parse_postfix());
  ExpressionPtr result = apply(tests(), name, "test", parse_arguments(std::move(operands)));
  return negated ? apply("not", {result}) : result;
}

ExpressionPtr ExpressionParser::parse_signed() {
  const Nesting nesting(depth_, kMaxDepth);
  if (accept("+")) return apply("negate", {apply("negate", {parse_signed()})});
  return accept("-") ? apply("negate", {parse_signed()}) : parse_postfix();
}

ExpressionPtr ExpressionParser::parse_postfix() {
  ExpressionPtr result = parse_primary();
  while (at(".") || at("[") || at("(")) {
    if (at("(")) {
      parse_arguments({});
      result = unsupported("calling the result of an expression");
    } else {
      result = take().text == "." ? parse_attribute(result) : parse_subscript(result);
    }
  }
  return result;
}

ExpressionPtr ExpressionParser::parse_attribute(ExpressionPtr subject) {
  if (peek().kind == Lexeme::Kind::kInteger) return apply("[]", {std::move(subject), parse_number()});
  const std::string name = expect_name();
  if (!at("(")) return apply(".", {std::move(subject), constant(Value::string(name))});
  return apply(methods(), name, "method", parse_arguments({std::move(subject)}));
}

ExpressionPtr ExpressionParser::parse_subscript(ExpressionPtr subject) {
  const auto parse_bound = [&] { return at(":") || at("]") ? constant(Value::none()) : parse_expression(); };
  Operands operands = {std::move(subject), at(":") ? parse_bound() : parse_expression()};
  const bool is_slice = accept(":");
  if (is_slice) {
    operands.push_back(parse_bound());
    operands.push_back(accept(":") ? parse_bound() : constant(Value::none()));
  }
  expect("]");
  return apply(is_slice ? "[:]" : "[]", std::move(operands));
}

ExpressionPtr ExpressionParser::parse_primary() {
  const Lexeme::Kind kind = peek().kind;
  if (kind == Lexeme::Kind::kName) return parse_name();
  if (kind == Lexeme::Kind::kInteger || kind == Lexeme::Kind::kFloat) return parse_number();
  if (kind == Lexeme::Kind::kString) {
    std::string text;
    while (peek().kind == Lexeme::Kind::kString) text += take().text;
    return constant(Value::string(text));
  }
  if (accept("[")) return parse_collection("list", "]");
  if (accept("{")) return parse_collection("dict", "}");
  if (!accept("(")) fail_expecting("an expression");
  ExpressionPtr inner = at(")") ? apply("tuple", {constant({})}) : parse_tuple();
  expect(")");
  return inner;
}

ExpressionPtr ExpressionParser::parse_name() {
  std::string name = take().text;
  if (name == "true" || name == "True") return constant(Value::boolean(true));
  if (name == "false" || name == "False") return constant(Value::boolean(false));
  if (name == "none" || name == "None") return constant(Value::none());
  if (!at("(")) return finish({.kind = Kind::kVariable, .name = std::move(name)});

  const Builtins known = functions();
  if (const auto function = std::ranges::find(known, name, &Builtin::name); function != known.end()) {
    return apply(*function, parse_arguments({constant({})}));
  }
  Expression call = parse_arguments({});
  call.kind = Kind::kMacroCall;
  call.name = std::move(name);
  return finish(std::move(call));
}

ExpressionPtr ExpressionParser::parse_number() {
  const Lexeme number = take();
  return constant(number.kind == Lexeme::Kind::kInteger ? Value::integer(read_number<int64_t>(number.text))
                                                        : Value::real(read_number<double>(number.text)));
}

ExpressionPtr ExpressionParser::parse_collection(std::string_view kind, std::string_view close) {
  Operands operands = {constant({})};
  while (!accept(close)) {
    operands.push_back(parse_expression());
    if (kind == "dict") {
      expect(":");
      operands.push_back(parse_expression());
    }
    if (!at(close)) expect(",");
  }
  return apply(kind, std::move(operands));
}

Expression ExpressionParser::parse_arguments(Operands operands) {
  Expression call{.operands = std::move(operands)};
  if (!accept("(")) return call;
  while (!accept(")")) {
    const bool unpacks_list = accept("*");
    if (at("**")) {
      call.keywords.push_back(take().text);
    } else if (!unpacks_list && (!call.keywords.empty() || at("=", 1))) {
      call.keywords.push_back(expect_name());
      expect("=");
    }
    const ExpressionPtr argument = parse_expression();
    call.operands.push_back(unpacks_list ? unsupported("unpacking arguments with \"*\"") : argument);
    if (!at(")")) expect(",");
  }
  return call;
}

}  // namespace stoker::jinja
