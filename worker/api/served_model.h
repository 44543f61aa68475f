#pragma once

#include <cstdint>
#include <vector>

#include "worker/api/grammar.h"
#include "worker/api/plan.h"
#include "worker/model/model.h"
#include "worker/text/chat_template.h"
#include "worker/text/tokenizer.h"

namespace stoker {

// What reading requests and writing responses need of a model. Any thread may use it.
struct ServedModel {
  explicit ServedModel(const Model& model);

  Tokenizer tokenizer;
  ChatTemplate chat_template;
  ToolFormat tool_format;
  GenerationDefaults generation;
  int32_t vocab;  // rows of the embedding table, which the tokenizer need not match
  std::vector<TokenId> eos_tokens;
  Grammars grammars;
};

}  // namespace stoker
