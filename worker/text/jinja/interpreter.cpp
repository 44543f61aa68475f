#include "worker/text/jinja/interpreter.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/print.h"

namespace stoker::jinja {
namespace {

constexpr int kMaxDepth = 1000;

// The variables of the template itself, of one turn of a loop, of one call of a macro or of one captured block. The
// names are views into the template or the caller's variables.
class Scope {
 public:
  explicit Scope(const Scope* outer) : outer_(outer) {}

  void set(std::string_view name, Value value) { variables_[name] = std::move(value); }
  bool has_own(std::string_view name) const { return variables_.contains(name); }

  Value get(std::string_view name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->outer_) {
      Budget::charge(name.size());
      if (const auto found = scope->variables_.find(name); found != scope->variables_.end()) return found->second;
    }
    return {};
  }

  // Sets one name to the value, or several to its items.
  void unpack(const std::vector<std::string>& names, const Value& value) {
    if (names.size() == 1) {
      set(names[0], value);
      return;
    }
    const Value list = to_list(value);
    if (list.items().size() != names.size()) {
      fail_input("cannot unpack {} items into {} names", list.items().size(), names.size());
    }
    for (size_t i = 0; i < names.size(); ++i) set(names[i], list.items()[i]);
  }

 private:
  const Scope* outer_;
  std::unordered_map<std::string_view, Value> variables_;
};

class Interpreter {
 public:
  explicit Interpreter(const Members& variables) {
    for (const Builtin& function : functions()) globals_.set(function.name, Value::function(nullptr));
    for (const auto& [name, value] : variables) globals_.set(name.as_view(), value);
  }

  MarkedText run(const Block& block) {
    MarkedText out;
    execute(block, globals_, out);
    return out;
  }

  int line() const { return line_; }

 private:
  enum class Flow : uint8_t { kNext, kBreak, kContinue };

  Flow execute(const Block& block, Scope& scope, MarkedText& out) {
    const Nesting nesting(depth_, kMaxDepth);
    for (const Statement& statement : block) {
      line_ = statement.line;
      Budget::charge(Budget::kStep);
      if (const Flow flow = execute(statement, scope, out); flow != Flow::kNext) return flow;
    }
    return Flow::kNext;
  }

  Flow execute(const Statement& statement, Scope& scope, MarkedText& out) {
    using Kind = Statement::Kind;
    switch (statement.kind) {
      case Kind::kPrint:
        print(evaluate(*statement.value, scope), out);
        break;
      case Kind::kIf:
        return execute(evaluate(*statement.condition, scope).is_true() ? statement.body : statement.otherwise, scope,
                       out);
      case Kind::kFor:
        run_loop(statement, scope, out);
        break;
      case Kind::kSet:
        scope.unpack(statement.names, evaluate(*statement.value, scope));
        break;
      case Kind::kSetAttribute:
        scope.get(statement.names[0]).assign(Value::string(statement.names[1]), evaluate(*statement.value, scope));
        break;
      case Kind::kMacro:
        scope.set(statement.names[0], Value::function(&statement));
        break;
      case Kind::kBreak:
        return Flow::kBreak;
      case Kind::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Value loop_items(const Statement& loop, const Scope& scope) {
    Value list = to_list(evaluate(*loop.value, scope));
    if (!loop.condition) return list;
    Items kept;
    for (const Value& item : Items(list.items())) {  // a copy, as the condition may append to the list
      Scope inner(&scope);
      inner.unpack(loop.names, item);
      if (evaluate(*loop.condition, inner).is_true()) kept.push_back(item);
    }
    return Value::list(std::move(kept));
  }

  void run_loop(const Statement& loop, const Scope& scope, MarkedText& out) {
    const Value list = loop_items(loop, scope);
    // Jinja runs the else block unless some turn reaches the end of the body.
    bool finished_a_turn = false;
    for (size_t index = 0; index < list.items().size(); ++index) {
      Budget::charge(4, Budget::kStep);
      Scope inner(&scope);
      inner.set("loop", Value::loop(list, index));
      inner.unpack(loop.names, list.items()[index]);
      const Flow flow = execute(loop.body, inner, out);
      if (flow == Flow::kBreak) break;
      if (flow == Flow::kNext) finished_a_turn = true;
    }
    if (!finished_a_turn) print(capture(loop.otherwise, Scope(&scope)), out);
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    using Kind = Expression::Kind;
    const Nesting nesting(depth_, kMaxDepth);
    Budget::charge(Budget::kStep);
    const auto operand = [&](size_t index) { return evaluate(*expression.operands[index], scope); };
    switch (expression.kind) {
      case Kind::kConstant:
        break;
      case Kind::kVariable:
        return scope.get(expression.name);
      case Kind::kBuiltin: {
        const Value subject = operand(0);
        return invoke(*expression.builtin, subject, evaluate_arguments(expression, 1, scope));
      }
      case Kind::kMacroCall:
        return call_macro(expression, scope);
      case Kind::kAnd:
      case Kind::kOr: {
        Value left = operand(0);
        return left.is_true() == (expression.kind == Kind::kOr) ? left : operand(1);
      }
      case Kind::kConditional:
        return operand(operand(0).is_true() ? 1 : 2);
      case Kind::kCapture:
        return capture(*expression.body, Scope(&scope));
      case Kind::kUnsupported:
        fail_input("{}", expression.name);
    }
    return expression.value;
  }

  Arguments evaluate_arguments(const Expression& call, size_t first, const Scope& scope) {
    const size_t first_named = call.operands.size() - call.keywords.size();
    Arguments arguments;
    for (size_t i = first; i < call.operands.size(); ++i) {
      Value value = evaluate(*call.operands[i], scope);
      if (i < first_named) {
        arguments.positional.push_back(std::move(value));
      } else if (call.keywords[i - first_named] == "**") {
        Budget::charge(value.members().size(), Budget::kItem);
        arguments.named.insert(arguments.named.end(), value.members().begin(), value.members().end());
      } else {
        arguments.named.emplace_back(Value::string(call.keywords[i - first_named]), std::move(value));
      }
    }
    line_ = call.line;
    return arguments;
  }

  Value call_macro(const Expression& call, const Scope& scope) {
    const Arguments arguments = evaluate_arguments(call, 0, scope);
    const Statement* macro = scope.get(call.name).macro();
    if (macro == nullptr) fail_input("the function \"{}\" is not supported, and is no macro here", call.name);
    const std::span parameters = std::span(macro->names).subspan(1);
    if (arguments.positional.size() > parameters.size()) fail_input("too many arguments for the macro {}", call.name);
    Budget::charge(parameters.size() * (arguments.named.size() + 1), Budget::kStep);

    Scope inner(&globals_);
    for (size_t i = 0; i < arguments.positional.size(); ++i) inner.set(parameters[i], arguments[i]);
    for (const auto& [name, value] : arguments.named) {
      const auto parameter = std::ranges::find(parameters, name.as_view());
      if (parameter == parameters.end())
        fail_input("the macro {} has no parameter {}", call.name, one_line(name.as_view()));
      inner.set(*parameter, value);
    }
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (inner.has_own(parameters[i])) continue;
      inner.set(parameters[i], macro->defaults[i] ? evaluate(*macro->defaults[i], inner) : Value());
    }
    return capture(macro->body, std::move(inner));
  }

  Value capture(const Block& block, Scope scope) {
    MarkedText text;
    execute(block, scope, text);
    return Value::string(std::move(text));
  }

  Scope globals_{nullptr};
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

MarkedText render(const Block& block, const Members& variables, uint64_t budget_units) {
  Interpreter interpreter(variables);
  const Budget budget(budget_units);
  try {
    return interpreter.run(block);
  } catch (const Error& error) {
    fail_input("line {}: {}", interpreter.line(), error.what());
  }
}

}  // namespace stoker::jinja
