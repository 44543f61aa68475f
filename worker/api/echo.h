#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "worker/text/tokenizer.h"

namespace stoker {

// The text of a prompt, with its special tokens spelled out.
std::string prompt_text(const Tokenizer& tokenizer, std::span<const TokenId> tokens);

// How many characters of `text` come before each of its tokens. A special token that the tokenizer added takes none.
std::vector<size_t> token_offsets(const Tokenizer& tokenizer, std::span<const TokenId> tokens, std::string_view text);

size_t count_code_points(std::string_view text);

}  // namespace stoker
