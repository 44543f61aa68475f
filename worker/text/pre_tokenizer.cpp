#include "worker/text/pre_tokenizer.h"

#include <cctype>

#include "base/error.h"
#include "worker/text/utf8.h"

namespace stoker {
namespace {

constexpr size_t kMaxSteps = 32;  // each is a level of recursion

// The pattern that the ByteLevel step has built in, from GPT-2.
constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

std::string literal_pattern(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (std::ispunct(static_cast<unsigned char>(byte)) != 0) pattern += '\\';
    pattern += byte;
  }
  return pattern;
}

}  // namespace

PreTokenizer::PreTokenizer(const JsonNode& setting) {
  if (setting) add(setting);
}

void PreTokenizer::add(const JsonNode& setting) {
  if (byte_level_) fail_input("a pre-tokenizer after ByteLevel is not supported");
  if (steps_.size() >= kMaxSteps) fail_input("a pre-tokenizer of over {} steps is not supported", kMaxSteps);
  const std::string type = setting["type"].text();
  if (type == "Sequence") {
    for (const JsonNode& step : setting["pretokenizers"].elements_if_any()) add(step);
  } else if (type == "Split") {
    add_split(setting);
  } else if (type == "Digits") {
    steps_.emplace_back(Regex(setting["individual_digits"].flag() ? R"(\p{N})" : R"(\p{N}+)"));
  } else if (type == "Metaspace") {
    add_metaspace(setting);
  } else if (type == "ByteLevel") {
    if (setting["add_prefix_space"].flag()) steps_.emplace_back(Spacing{" ", Spacing::Prefix::kAlways});
    if (setting["use_regex"].flag(true)) steps_.emplace_back(Regex(kByteLevelPattern));
    byte_level_ = true;
  } else {
    setting["type"].unsupported();
  }
}

void PreTokenizer::add_split(const JsonNode& setting) {
  const std::string behavior = setting["behavior"].text();
  const JsonNode literal = setting["pattern"]["String"];
  if (behavior == "Isolated") {
    steps_.emplace_back(Regex(literal ? literal_pattern(literal.text()) : setting["pattern"]["Regex"].text()));
  } else if (behavior == "MergedWithPrevious" && literal && !literal.text().empty() && !setting["invert"].flag()) {
    steps_.emplace_back(CutAfter{literal.text()});
  } else {
    setting["behavior"].unsupported();
  }
}

void PreTokenizer::add_metaspace(const JsonNode& setting) {
  Spacing spacing{setting["replacement"].text(), Spacing::Prefix::kAlways};
  const std::string scheme = setting["prepend_scheme"] ? setting["prepend_scheme"].text() : "always";
  if (scheme == "never" || !setting["add_prefix_space"].flag(true)) {
    spacing.prefix = Spacing::Prefix::kNever;
  } else if (scheme == "first") {
    spacing.prefix = Spacing::Prefix::kFirst;
  } else if (scheme != "always") {
    setting["prepend_scheme"].unsupported();
  }
  steps_.emplace_back(spacing);
  if (setting["split"].flag(true)) steps_.emplace_back(Regex(formatted("{0}[^{0}]*", literal_pattern(spacing.space))));
}

void PreTokenizer::split(std::string_view text, bool starts_input, const TakeWord& take) const {
  split_from(0, text, starts_input, take);
}

void PreTokenizer::split_from(size_t step, std::string_view text, bool starts_input, const TakeWord& take) const {
  if (step == steps_.size()) {
    take(text);
  } else if (const auto* regex = std::get_if<Regex>(&steps_[step])) {
    regex->split(text, [&](std::string_view part) {
      split_from(step + 1, part, starts_input && part.data() == text.data(), take);
    });
  } else if (const auto* cut = std::get_if<CutAfter>(&steps_[step])) {
    for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
      const size_t found = find_text(text, cut->delimiter, begin);
      end = found == std::string_view::npos ? text.size() : found + cut->delimiter.size();
      split_from(step + 1, text.substr(begin, end - begin), starts_input && begin == 0, take);
    }
  } else {
    const auto& [space, prefix] = std::get<Spacing>(steps_[step]);
    const bool wants_prefix = prefix == Spacing::Prefix::kAlways || (prefix == Spacing::Prefix::kFirst && starts_input);
    std::string spaced = wants_prefix && !text.starts_with(' ') && !text.starts_with(space) ? space : "";
    for (const char& byte : text) spaced += byte == ' ' ? std::string_view(space) : std::string_view(&byte, 1);
    split_from(step + 1, spaced, starts_input, take);
  }
}

}  // namespace stoker
