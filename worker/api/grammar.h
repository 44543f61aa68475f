#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "worker/text/tokenizer.h"

// Constrained decoding, through XGrammar. No other file includes its headers.

namespace xgrammar {
class CompiledGrammar;
class GrammarMatcher;
}  // namespace xgrammar

namespace stoker {

struct Grammar {
  std::shared_ptr<const xgrammar::CompiledGrammar> compiled;
  std::string unenforced;  // what XGrammar left out of it, if anything
};

// Compiles grammars for one vocabulary, and remembers the latest. Any thread may call.
class Grammars {
 public:
  Grammars(const Tokenizer& tokenizer, int32_t vocab, const std::vector<TokenId>& eos_tokens);

  // `source` is one of XGrammar's structural tags. Throws a bad-input Error.
  Grammar compile(const std::string& source) const;

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

// How far one answer has come in its grammar. That depends on nothing but the tokens, so replaying a journal rebuilds
// it.
class GrammarState {
 public:
  GrammarState(const Grammar& grammar, std::span<const TokenId> generated);
  GrammarState(GrammarState&& other) noexcept;
  GrammarState& operator=(GrammarState&& other) noexcept;
  ~GrammarState();

  void add_generated(TokenId token);

  // Bit `token % 32` of word `token / 32` is set if that token may come next. Where the grammar has ended or no token
  // fits it, those are the end-of-sequence tokens. Valid until the next call.
  std::span<const uint32_t> allowed_tokens();

 private:
  std::unique_ptr<xgrammar::GrammarMatcher> matcher_;
  std::span<const std::string> token_bytes_;  // which the matcher keeps alive
  std::vector<uint32_t> mask_;
  unsigned char last_byte_ = 0;
  bool over_ = false;
};

}  // namespace stoker
