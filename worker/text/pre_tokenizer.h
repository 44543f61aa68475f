#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "base/json_node.h"
#include "worker/text/regex.h"

namespace stoker {

// The "pre_tokenizer" of tokenizer.json, which cuts text into the words that BPE sees. Any thread may call.
class PreTokenizer {
 public:
  using TakeWord = std::function<void(std::string_view word)>;

  explicit PreTokenizer(const JsonNode& setting);

  // Whether the vocabulary spells bytes. The words are passed on as they are, not in that spelling.
  bool byte_level() const { return byte_level_; }

  // `starts_input` is false for text that follows an added token.
  void split(std::string_view text, bool starts_input, const TakeWord& take) const;

 private:
  // Writes spaces as `space`, and puts one before a text that has none.
  struct Spacing {
    enum class Prefix : uint8_t { kNever, kFirst, kAlways };

    std::string space;
    Prefix prefix;
  };

  // Ends a word after each `delimiter`.
  struct CutAfter {
    std::string delimiter;
  };

  void add(const JsonNode& setting);
  void add_split(const JsonNode& setting);
  void add_metaspace(const JsonNode& setting);
  void split_from(size_t step, std::string_view text, bool starts_input, const TakeWord& take) const;

  std::vector<std::variant<Regex, Spacing, CutAfter>> steps_;
  bool byte_level_ = false;
};

}  // namespace stoker
