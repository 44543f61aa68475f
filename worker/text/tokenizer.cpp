#include "worker/text/tokenizer.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/units.h"
#include "worker/text/tokenizer_parts.h"
#include "worker/text/utf8.h"

namespace stoker {
namespace {

// Keeps positions within 32 bits, also after spaces have been rewritten.
constexpr size_t kMaxTextBytes = 256 * kMiB;

// From this length on, encoding a word takes longer than fewest_tokens() does.
constexpr size_t kLongWordBytes = 64 * kKiB;

struct TooManyTokens : std::exception {};

// A lower bound on the tokens of a word: each byte takes at least its share of the longest token that holds such a
// byte.
size_t fewest_tokens(const TokenizerParts& parts, std::string_view word) {
  const TokenStrings& tokens = parts.decoder.byte_level() ? parts.decoder.token_bytes() : parts.bpe.spellings();
  std::array<size_t, 256> longest{};
  for (TokenId id = 0; id < tokens.size(); ++id) {
    const std::string_view token = tokens[id];
    for (const unsigned char byte : token) longest[byte] = std::max(longest[byte], token.size());
  }
  std::array<size_t, 256> counts{};
  for (const unsigned char byte : word) ++counts[byte];
  size_t fewest = 0;
  for (size_t byte = 0; byte < counts.size(); ++byte) fewest += longest[byte] == 0 ? 0 : counts[byte] / longest[byte];
  return fewest;
}

// Appends the added tokens in `text`, and in turn calls `encode(begin, end)` for each stretch between them.
template <typename Encode>
void encode_around(const AddedTokenFinder& finder, const MarkedText& text, std::vector<TokenId>& tokens,
                   const Encode& encode) {
  size_t done = 0;
  while (const auto match = finder.find(text, done)) {
    if (match->begin > done) encode(done, match->begin);
    tokens.push_back(match->id);
    done = match->end;
  }
  if (done < text.size()) encode(done, text.size());
}

}  // namespace

Tokenizer Tokenizer::load(const fs::path& folder) {
  const fs::path path = folder / "tokenizer.json";
  if (!is_listed(path)) fail_input("{} has no tokenizer.json; `transformers` can write one", folder.string());
  const TokenizerConfig config = TokenizerConfig::load(folder);
  const std::string json = read_file(path);
  try {
    return Tokenizer(TokenizerParts::parse(json, config));
  } catch (const Error& error) {
    fail_input("cannot load {}: {}", path.string(), error.what());
  }
}

Tokenizer::Tokenizer(std::unique_ptr<const TokenizerParts> parts) : parts_(std::move(parts)) {}
Tokenizer::Tokenizer(Tokenizer&& other) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&& other) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  return *encode(MarkedText(text), add_special_tokens, SIZE_MAX);
}

std::optional<std::vector<TokenId>> Tokenizer::encode(const MarkedText& text, bool add_special_tokens,
                                                      size_t most_tokens) const {
  if (text.size() > kMaxTextBytes) fail_input("cannot tokenize more than {} of text", format_bytes(kMaxTextBytes));
  if (!is_utf8(text.view())) fail_input("cannot tokenize text that is not UTF-8");
  const auto& [before, after] = add_special_tokens ? parts_->frame : TokenFrame();
  std::vector<TokenId> tokens = before;
  Bpe::Scratch scratch;
  const PreTokenizer::TakeWord encode_word = [&](std::string_view word) {
    if (tokens.size() + (word.size() > kLongWordBytes ? fewest_tokens(*parts_, word) : 0) > most_tokens)
      throw TooManyTokens();
    parts_->bpe.encode(word, scratch, tokens);
  };
  try {
    encode_around(parts_->raw_tokens, text, tokens, [&](size_t raw_begin, size_t raw_end) {
      const MarkedText normalized = parts_->normalizer.apply(text.slice(raw_begin, raw_end));
      encode_around(parts_->normalized_tokens, normalized, tokens, [&](size_t begin, size_t end) {
        const bool starts_input = raw_begin == 0 && begin == 0;
        parts_->pre_tokenizer.split(normalized.view().substr(begin, end - begin), starts_input, encode_word);
      });
    });
  } catch (const TooManyTokens&) {
    return std::nullopt;
  }
  tokens.insert(tokens.end(), after.begin(), after.end());
  if (tokens.size() > most_tokens) return std::nullopt;
  return tokens;
}

std::string_view Tokenizer::token_bytes(TokenId id) const { return parts_->decoder.token_bytes()[id]; }

bool Tokenizer::is_special(TokenId id) const { return parts_->bpe.is_special(id); }

int32_t Tokenizer::vocabulary_size() const { return parts_->decoder.token_bytes().size(); }

std::optional<TokenId> Tokenizer::eos_token() const { return parts_->eos_token; }

}  // namespace stoker
