#include "worker/text/bpe.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "worker/text/utf8.h"

namespace stoker {
namespace {

constexpr int32_t kNone = -1;

uint64_t hash_of(TokenId left, TokenId right) {
  const uint64_t mixed = (static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right)) * 0x9E3779B97F4A7C15;
  return mixed ^ mixed >> 32;
}

}  // namespace

Bpe::Bpe(Vocabulary vocabulary, const SpelledMerges& merges, Options options, std::vector<bool> is_special)
    : vocabulary_(std::move(vocabulary)), options_(options), is_special_(std::move(is_special)) {
  for (size_t byte = 0; byte < byte_tokens_.size(); ++byte) {
    byte_tokens_[byte] = find_ordinary(options.byte_level ? spell_bytes(std::string(1, static_cast<char>(byte)))
                                                          : fallback_spelling(byte));
    // Gemma spells the tab as itself, and may have no byte token for it.
    if (!byte_tokens_[byte] && !options.byte_level && byte < 0x80)
      byte_tokens_[byte] = find_ordinary(std::string(1, static_cast<char>(byte)));
    // Without an unknown token, `tokenizers` drops a byte that it cannot spell. SmolLM2 lacks a few.
    if (!byte_tokens_[byte] && (options.has_unknown_token || !options.byte_level)) {
      fail_input("a vocabulary with no token for the byte 0x{:02X} is not supported", byte);
    }
  }
  index_merges(merges);
}

void Bpe::index_merges(const SpelledMerges& merges) {
  if (merges.lengths.size() > HashIndex::kMaxEntries) fail_input("there are over {} merges", HashIndex::kMaxEntries);
  const auto id_of = [&](std::string_view spelling) {
    const std::optional<TokenId> id = vocabulary_.find(spelling);
    if (!id) fail_input("a merge needs the token \"{}\", which is not in the vocabulary", one_line(spelling));
    return *id;
  };

  merges_.reserve(merges.lengths.size());
  std::string_view rest = merges.spellings;
  for (const auto [left, right] : merges.lengths) {
    const Merge merge{id_of(rest.substr(0, left)), id_of(rest.substr(left, right)),
                      id_of(rest.substr(0, left + right))};
    rest.remove_prefix(left + right);
    if (!is_special(merge.result)) merges_.push_back(merge);
  }

  merge_index_ = HashIndex(merges_.size());
  for (uint32_t rank = 0; rank < merges_.size(); ++rank) {
    const Merge& merge = merges_[rank];
    merge_index_.put(hash_of(merge.left, merge.right), rank,
                     [&](uint32_t other) { return merges_[other].joins(merge.left, merge.right); });
  }
}

void Bpe::encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& tokens) const {
  if (options_.ignore_merges) {
    if (const auto whole = options_.byte_level ? find_ordinary(spell_bytes(word)) : find_ordinary(word)) {
      tokens.push_back(*whole);
      return;
    }
  }
  start_symbols(word, scratch);
  if (scratch.symbols.empty()) return;
  merge_symbols(scratch);
  for (int32_t at = 0; at != kNone; at = scratch.symbols[at].next) tokens.push_back(scratch.symbols[at].id);
}

std::optional<TokenId> Bpe::find_ordinary(std::string_view spelling) const {
  const std::optional<TokenId> id = vocabulary_.find(spelling);
  return id && is_special(*id) ? std::nullopt : id;
}

void Bpe::start_symbols(std::string_view word, Scratch& scratch) const {
  auto& symbols = scratch.symbols;
  const auto add = [&](TokenId id) {
    const auto position = static_cast<int32_t>(symbols.size());
    symbols.push_back({id, position - 1, position + 1});
  };
  const auto add_bytes = [&](std::string_view bytes) {
    for (const char byte : bytes) {
      if (const std::optional<TokenId> id = byte_tokens_[static_cast<uint8_t>(byte)]) add(*id);
    }
  };

  symbols.clear();
  if (options_.byte_level) {
    add_bytes(word);
  } else {
    for (size_t offset = 0; offset < word.size();) {
      const std::string_view character = word.substr(offset, character_at(word, offset).bytes);
      if (const std::optional<TokenId> id = find_ordinary(character)) {
        add(*id);
      } else {
        add_bytes(character);
      }
      offset += character.size();
    }
  }
  if (!symbols.empty()) symbols.back().next = kNone;
}

void Bpe::queue_merge(int32_t position, Scratch& scratch) const {
  if (position == kNone || scratch.symbols[position].next == kNone) return;
  const TokenId left = scratch.symbols[position].id;
  const TokenId right = scratch.symbols[scratch.symbols[position].next].id;
  const std::optional<uint32_t> rank =
      merge_index_.find(hash_of(left, right), [&](uint32_t other) { return merges_[other].joins(left, right); });
  if (!rank) return;
  scratch.queue.push_back(uint64_t{*rank} << 32 | static_cast<uint32_t>(position));
  std::ranges::push_heap(scratch.queue, std::greater());
}

void Bpe::merge_symbols(Scratch& scratch) const {
  auto& [symbols, queue] = scratch;
  for (int32_t position = 0; position < std::ssize(symbols); ++position) queue_merge(position, scratch);
  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const Merge& merge = merges_[queue.back() >> 32];
    const auto position = static_cast<int32_t>(queue.back());
    queue.pop_back();

    Scratch::Symbol& left = symbols[position];
    if (left.next == kNone) continue;
    Scratch::Symbol& right = symbols[left.next];
    if (!merge.joins(left.id, right.id)) continue;  // a better merge has taken one of the two

    left.id = merge.result;
    left.next = std::exchange(right.next, kNone);
    if (left.next != kNone) symbols[left.next].previous = position;
    queue_merge(left.previous, scratch);
    queue_merge(position, scratch);
  }
}

}  // namespace stoker
