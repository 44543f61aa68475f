#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/json_node.h"
#include "worker/text/bpe.h"
#include "worker/text/vocabulary.h"

namespace stoker {

// tokenizer.json. Its vocabulary and merges are over ten megabytes that every cold start reads, so they go straight
// into their tables, and only the other members become JSON documents.
struct TokenizerFile {
  // Throws a bad-input Error.
  static TokenizerFile parse(std::string_view json);

  // A member of the file, such as "decoder", or of its model, such as "model.type".
  JsonNode operator[](const std::string& place) const;

  TokenStrings spellings;
  SpelledMerges merges;
  std::map<std::string, JsonNode> settings;
};

}  // namespace stoker
