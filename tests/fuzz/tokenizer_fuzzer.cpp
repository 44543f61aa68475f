// The input is a tokenizer.json, then a NUL and a text to encode and decode with it.

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "worker/text/detokenizer.h"
#include "worker/text/tokenizer_parts.h"
#include "worker/text/utf8.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stoker;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::string_view json = input.substr(0, input.find('\0'));
  const std::string_view text = input.substr(json.size());
  try {
    const Tokenizer tokenizer(TokenizerParts::parse(json, {}));
    Detokenizer detokenizer(tokenizer);
    for (const char id : text) {
      if (!is_utf8(detokenizer.push(id))) std::abort();
    }
    if (!is_utf8(detokenizer.flush())) std::abort();
    const std::vector<TokenId> of_marked = *tokenizer.encode(MarkedText(text, true), false, SIZE_MAX);
    for (const TokenId id : of_marked) {
      if (tokenizer.is_special(id)) std::abort();
    }
    for (const TokenId id : tokenizer.encode(text, true)) {
      if (id < 0 || id >= tokenizer.vocabulary_size()) std::abort();
    }
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
