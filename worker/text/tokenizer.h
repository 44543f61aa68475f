#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "worker/text/token.h"

namespace stoker {

class MarkedText;
struct TokenizerParts;

// A BPE tokenizer that gives the ids of Hugging Face's `tokenizers`. It never changes after loading, so any thread
// may call. Every failure is a bad-input Error.
class Tokenizer {
 public:
  // Reads tokenizer.json and, where they exist, tokenizer_config.json and special_tokens_map.json.
  static Tokenizer load(const fs::path& folder);

  explicit Tokenizer(std::unique_ptr<const TokenizerParts> parts);
  Tokenizer(Tokenizer&& other) noexcept;
  Tokenizer& operator=(Tokenizer&& other) noexcept;
  ~Tokenizer();

  // Special tokens spelled out in `text` are matched. `add_special_tokens` adds those that the post-processor puts
  // around a text, usually a BOS. Text that is not UTF-8 is refused.
  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const;
  // Matches no special token that covers a marked byte. Gives nothing, and stops working, once the text is known to
  // have more than `most_tokens`.
  std::optional<std::vector<TokenId>> encode(const MarkedText& text, bool add_special_tokens, size_t most_tokens) const;

  // What the token adds to a text; not always whole characters. Empty for an id outside the vocabulary. Valid as
  // long as the tokenizer.
  std::string_view token_bytes(TokenId id) const;
  bool is_special(TokenId id) const;
  // One more than the highest id, added tokens included. A model's embedding table may be larger.
  int32_t vocabulary_size() const;
  std::optional<TokenId> eos_token() const;

  const TokenizerParts& parts() const { return *parts_; }

 private:
  std::unique_ptr<const TokenizerParts> parts_;
};

}  // namespace stoker
