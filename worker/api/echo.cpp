#include "worker/api/echo.h"

#include <algorithm>

#include "worker/text/detokenizer.h"

namespace stoker {

std::string prompt_text(const Tokenizer& tokenizer, std::span<const TokenId> tokens) {
  Detokenizer detokenizer(tokenizer);
  std::string text;
  for (const TokenId token : tokens) text += detokenizer.push(token, /*spells_special=*/true);
  return text + detokenizer.flush();
}

std::vector<size_t> token_offsets(const Tokenizer& tokenizer, std::span<const TokenId> tokens, std::string_view text) {
  Detokenizer detokenizer(tokenizer);
  std::vector<size_t> offsets;
  offsets.reserve(tokens.size());
  size_t characters = 0;
  for (const TokenId token : tokens) {
    offsets.push_back(characters);
    const std::string piece =
        detokenizer.push(token, /*spells_special=*/text.starts_with(tokenizer.token_bytes(token)));
    const size_t bytes = std::min(piece.size(), text.size());
    characters += count_code_points(text.substr(0, bytes));
    text.remove_prefix(bytes);
  }
  return offsets;
}

size_t count_code_points(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace stoker
