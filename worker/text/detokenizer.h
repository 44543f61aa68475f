#pragma once

#include <string>

#include "worker/text/tokenizer.h"

namespace stoker {

// Turns one sequence of tokens into text as it grows. The pieces are valid UTF-8, and together equal what
// `tokenizers` decodes from the whole sequence with special tokens skipped. Copyable; for one thread at a time. The
// tokenizer must outlive it.
class Detokenizer {
 public:
  // SentencePiece-style tokenizers drop the space that starts a text. A completion's first space must stay.
  enum class Start : uint8_t { kNewText, kContinuation };

  explicit Detokenizer(const Tokenizer& tokenizer, Start start = Start::kNewText);

  // The text that this token completes, often empty. Ids outside the vocabulary give nothing, and so do special
  // tokens unless `spells_special`.
  std::string push(TokenId id, bool spells_special = false);
  // What is still held back, with U+FFFD for an unfinished character. Call it after the last token.
  std::string flush();

 private:
  std::string without_first_space(std::string text);

  const TokenizerParts* parts_;
  std::string held_;
  bool drops_space_;
};

}  // namespace stoker
