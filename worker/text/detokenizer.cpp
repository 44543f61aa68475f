#include "worker/text/detokenizer.h"

#include <utility>

#include "worker/text/tokenizer_parts.h"
#include "worker/text/utf8.h"

namespace stoker {
namespace {

// Takes all from `bytes` but an unfinished last character, with U+FFFD for what can never become valid.
std::string take_finished(std::string& bytes) {
  std::string text;
  size_t offset = 0;
  while (offset < bytes.size()) {
    const Character next = character_at(bytes, offset);
    if (next.state == Character::State::kUnfinished) break;
    text += next.state == Character::State::kValid ? std::string_view(bytes).substr(offset, next.bytes)
                                                   : kReplacementCharacter;
    offset += next.bytes;
  }
  bytes.erase(0, offset);
  return text;
}

}  // namespace

Detokenizer::Detokenizer(const Tokenizer& tokenizer, Start start)
    : parts_(&tokenizer.parts()), drops_space_(start == Start::kNewText && parts_->decoder.drops_first_space()) {}

std::string Detokenizer::push(TokenId id, bool spells_special) {
  const Decoder& decoder = parts_->decoder;
  const std::string_view bytes = decoder.token_bytes()[id];
  if (bytes.empty() || (parts_->bpe.is_special(id) && !spells_special)) return {};
  if (decoder.byte_level()) return take_finished(held_ += bytes);
  // One bad byte turns a whole run of fallback bytes into U+FFFD, so none is certain until the run ends.
  if (decoder.is_fallback_byte(id)) {
    held_ += bytes;
    return {};
  }
  std::string text = flush();
  return text += without_first_space(std::string(bytes));
}

std::string Detokenizer::flush() {
  std::string bytes = std::exchange(held_, {});
  if (is_utf8(bytes)) return without_first_space(std::move(bytes));
  drops_space_ = false;
  if (parts_->decoder.byte_level()) return std::string(kReplacementCharacter);
  std::string text;
  for (size_t i = 0; i < bytes.size(); ++i) text += kReplacementCharacter;
  return text;
}

std::string Detokenizer::without_first_space(std::string text) {
  if (!text.empty() && std::exchange(drops_space_, false) && text[0] == ' ') text.erase(0, 1);
  return text;
}

}  // namespace stoker
