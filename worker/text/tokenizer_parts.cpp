#include "worker/text/tokenizer_parts.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "base/error.h"
#include "worker/text/tokenizer_file.h"

namespace stoker {
namespace {

Bpe::Options read_bpe_options(const TokenizerFile& file, bool byte_level) {
  if (const JsonNode dropout = file["model.dropout"]; dropout && dropout.number(0, 1) != 0) dropout.unsupported();
  for (const char* place : {"model.continuing_subword_prefix", "model.end_of_word_suffix"}) {
    if (const JsonNode affix = file[place]; affix && !affix.text().empty()) affix.unsupported();
  }
  if (!byte_level && !file["model.byte_fallback"].flag()) {
    fail_input("BPE with neither a ByteLevel pre-tokenizer nor byte_fallback is not supported");
  }
  return {.byte_level = byte_level,
          .ignore_merges = file["model.ignore_merges"].flag(),
          .has_unknown_token = static_cast<bool>(file["model.unk_token"])};
}

// Like `tokenizers`, this ignores the ids in the files: a token that the vocabulary lacks takes the next free one.
std::vector<AddedToken> collect_added_tokens(const TokenizerFile& file, const TokenizerConfig& config,
                                             const Vocabulary& vocabulary) {
  std::vector<AddedToken> tokens;
  std::set<std::string> seen;
  TokenId next_id = vocabulary.spellings().size();
  const auto add = [&](AddedToken token) {
    if (token.content.empty() || !seen.insert(token.content).second) return;
    const std::optional<TokenId> known = vocabulary.find(token.content);
    token.id = known ? *known : next_id++;
    tokens.push_back(std::move(token));
  };
  for (const JsonNode& token : file["added_tokens"].elements_if_any()) add(AddedToken::read(token));
  for (const AddedToken& token : config.added_tokens) add(token);
  return tokens;
}

std::optional<TokenId> find_eos(const TokenizerConfig& config, const std::vector<AddedToken>& tokens) {
  const auto name = config.named_tokens.find("eos_token");
  if (name == config.named_tokens.end()) return std::nullopt;
  const auto token = std::ranges::find(tokens, name->second, &AddedToken::content);
  return token == tokens.end() ? std::nullopt : std::optional(token->id);
}

void wrap_in_template(const JsonNode& processor, int32_t vocabulary_size, TokenFrame& frame) {
  TokenFrame outer;
  int texts = 0;
  for (const JsonNode& piece : processor["single"].elements_if_any()) {
    if (piece["Sequence"]) {
      ++texts;
      continue;
    }
    for (const JsonNode& id :
         processor["special_tokens"][piece["SpecialToken"]["id"].text()]["ids"].elements_if_any()) {
      (texts == 0 ? outer.before : outer.after).push_back(static_cast<TokenId>(id.integer(0, vocabulary_size - 1)));
    }
  }
  if (texts != 1) processor["single"].unsupported();
  frame.before.insert(frame.before.begin(), outer.before.begin(), outer.before.end());
  frame.after.insert(frame.after.end(), outer.after.begin(), outer.after.end());
}

void add_post_processor(const JsonNode& processor, int32_t vocabulary_size, TokenFrame& frame) {
  if (!processor) return;
  const std::string type = processor["type"].text();
  if (type == "Sequence") {
    for (const JsonNode& step : processor["processors"].elements_if_any())
      add_post_processor(step, vocabulary_size, frame);
  } else if (type == "TemplateProcessing") {
    wrap_in_template(processor, vocabulary_size, frame);
  } else if (type != "ByteLevel") {  // which only adjusts offsets
    processor["type"].unsupported();
  }
}

}  // namespace

std::unique_ptr<const TokenizerParts> TokenizerParts::parse(std::string_view json, const TokenizerConfig& config) {
  if (json.starts_with("version https://git-lfs")) fail_input("it is a Git LFS pointer; run `git lfs pull`");
  TokenizerFile file = TokenizerFile::parse(json);
  Vocabulary vocabulary(std::move(file.spellings));
  if (vocabulary.spellings().size() == 0) fail_input("model.vocab is missing or empty");
  Normalizer normalizer(file["normalizer"]);
  PreTokenizer pre_tokenizer(file["pre_tokenizer"]);
  const Bpe::Options options = read_bpe_options(file, pre_tokenizer.byte_level());

  std::vector<AddedToken> added = collect_added_tokens(file, config, vocabulary);
  const std::optional<TokenId> eos_token = find_eos(config, added);
  for (AddedToken& token : added) {
    if (token.normalized) token.content = normalizer.apply(MarkedText(token.content)).view();
  }
  Decoder decoder(file["decoder"], vocabulary, added);
  TokenFrame frame;
  add_post_processor(file["post_processor"], decoder.token_bytes().size(), frame);

  std::vector<bool> is_special(decoder.token_bytes().size());
  std::vector<AddedToken> raw;
  std::vector<AddedToken> normalized;
  for (const AddedToken& token : added) {
    is_special[token.id] = token.special;
    (token.normalized ? normalized : raw).push_back(token);
  }
  return std::make_unique<const TokenizerParts>(
      TokenizerParts{.raw_tokens = AddedTokenFinder(std::move(raw)),
                     .normalizer = std::move(normalizer),
                     .normalized_tokens = AddedTokenFinder(std::move(normalized)),
                     .pre_tokenizer = std::move(pre_tokenizer),
                     .bpe = Bpe(std::move(vocabulary), file.merges, options, std::move(is_special)),
                     .frame = std::move(frame),
                     .decoder = std::move(decoder),
                     .eos_token = eos_token});
}

}  // namespace stoker
