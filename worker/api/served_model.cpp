#include "worker/api/served_model.h"

#include "worker/api/tool_format.h"

namespace stoker {
namespace {

// Some models name the token that ends a turn only in the tokenizer's files.
std::vector<TokenId> all_eos_tokens(const Model& model, const Tokenizer& tokenizer) {
  std::vector<TokenId> tokens = model.generation.eos_tokens;
  if (const auto token = tokenizer.eos_token(); token && *token < model.architecture.vocab) tokens.push_back(*token);
  return tokens;
}

}  // namespace

ServedModel::ServedModel(const Model& model)
    : tokenizer(Tokenizer::load(model.folder)),
      chat_template(ChatTemplate::load(model.folder)),
      tool_format(tool_format_of(chat_template)),
      generation(model.generation),
      vocab(model.architecture.vocab),
      eos_tokens(all_eos_tokens(model, tokenizer)),
      grammars(tokenizer, vocab, eos_tokens) {}

}  // namespace stoker
