#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "worker/text/hash_index.h"
#include "worker/text/token.h"
#include "worker/text/vocabulary.h"

namespace stoker {

// The merges as the file spells them, best first. The halves of each stand side by side, and so spell the result.
struct SpelledMerges {
  struct Lengths {
    uint32_t left;
    uint32_t right;
  };

  std::string spellings;
  std::vector<Lengths> lengths;
};

// Byte-pair encoding of single words. It never changes after construction.
class Bpe {
 public:
  struct Options {
    bool byte_level = false;     // words start as bytes; otherwise as characters, with byte fallback
    bool ignore_merges = false;  // a word that is in the vocabulary is one token
    bool has_unknown_token = false;
  };

  // Special tokens are matched before a text is cut into words, so no word is allowed to become one.
  Bpe(Vocabulary vocabulary, const SpelledMerges& merges, Options options, std::vector<bool> is_special);

  // Working memory that one thread reuses from word to word.
  struct Scratch {
    struct Symbol {
      TokenId id;
      int32_t previous;
      int32_t next;
    };

    std::vector<Symbol> symbols;
    std::vector<uint64_t> queue;  // a heap of possible merges: the rank above the left symbol's position
  };

  // Appends the tokens of `word`, in time O(n log n).
  void encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& tokens) const;

  const TokenStrings& spellings() const { return vocabulary_.spellings(); }
  bool is_special(TokenId id) const { return id >= 0 && id < std::ssize(is_special_) && is_special_[id]; }

 private:
  struct Merge {
    TokenId left;
    TokenId right;
    TokenId result;

    bool joins(TokenId first, TokenId second) const { return left == first && right == second; }
  };

  void index_merges(const SpelledMerges& merges);
  std::optional<TokenId> find_ordinary(std::string_view spelling) const;
  void start_symbols(std::string_view word, Scratch& scratch) const;
  void queue_merge(int32_t position, Scratch& scratch) const;
  void merge_symbols(Scratch& scratch) const;

  Vocabulary vocabulary_;
  Options options_;
  std::vector<bool> is_special_;
  std::array<std::optional<TokenId>, 256> byte_tokens_;
  std::vector<Merge> merges_;  // by rank
  HashIndex merge_index_;
};

}  // namespace stoker
