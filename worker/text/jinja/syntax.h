#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/error.h"
#include "worker/text/jinja/builtins.h"
#include "worker/text/jinja/value.h"

namespace stoker::jinja {

struct Expression;
struct Statement;

using ExpressionPtr = std::shared_ptr<const Expression>;
using Block = std::vector<Statement>;

struct Expression {
  enum class Kind : uint8_t {
    kConstant,     // `value`
    kVariable,     // the one called `name`
    kBuiltin,      // `builtin`, with the first operand as its subject and the others as its arguments
    kMacroCall,    // the macro called `name`, with the operands as its arguments
    kAnd,          // two operands
    kOr,           // two operands
    kConditional,  // the operands are the condition and the two choices
    kCapture,      // the text that `body` writes
    kUnsupported,  // fails if it is reached; `name` is the complaint
  };

  Kind kind = Kind::kConstant;
  int line = 0;
  int height = 1;  // of the tree of operands
  Value value;
  std::string name;
  const Builtin* builtin = nullptr;
  std::vector<ExpressionPtr> operands;
  std::vector<std::string> keywords;  // of the last operands; "**" for a mapping to be unpacked
  std::shared_ptr<const Block> body;
};

struct Statement {
  enum class Kind : uint8_t {
    kPrint,         // `value`
    kIf,            // `condition`, `body` and `otherwise`
    kFor,           // `names` in `value`, if any `condition` holds: `body`; with no such item: `otherwise`
    kSet,           // `names` to `value`
    kSetAttribute,  // `names` are a namespace and its attribute, to be set to `value`
    kMacro,         // `names` are the macro's and then its parameters'; `defaults` and `body`
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kPrint;
  int line = 0;
  std::vector<std::string> names;
  ExpressionPtr value;
  ExpressionPtr condition;
  std::vector<ExpressionPtr> defaults;  // one for each parameter, null where there is none
  Block body;
  Block otherwise;
};

// Counts one level of recursion while it lives, and refuses a level too many for the stack.
class Nesting {
 public:
  Nesting(int& depth, int limit) : depth_(depth) {
    if (depth >= limit) fail_input("it nests deeper than {} levels", limit);
    ++depth;
  }
  Nesting(const Nesting&) = delete;
  Nesting& operator=(const Nesting&) = delete;
  ~Nesting() { --depth_; }

 private:
  int& depth_;
};

}  // namespace stoker::jinja
