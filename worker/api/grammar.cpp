#include "worker/api/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "base/units.h"
#include "worker/api/markers.h"

namespace stoker {
namespace {

constexpr size_t kRememberedGrammars = 64;
constexpr int64_t kSharedMaskBytes = 96 * kMiB;  // XGrammar keeps a third of this in masks that grammars have in common

// XGrammar warns where it leaves a constraint out.
thread_local std::string last_warning;

// Its messages may quote a whole schema.
std::string short_line(std::string_view message) { return one_line(formatted("{:.300}", trim(message))); }

// XGrammar counts any lead byte and its continuation bytes as a character. Overlong forms, surrogates and numbers past
// U+10FFFF would reach the client as several U+FFFD, and so break a limit on a string's length.
bool spells_no_character(unsigned char previous, unsigned char byte) {
  return byte == 0xC0 || byte == 0xC1 || byte > 0xF4 || (previous == 0xE0 && byte < 0xA0) ||
         (previous == 0xED && byte > 0x9F) || (previous == 0xF0 && byte < 0x90) || (previous == 0xF4 && byte > 0x8F);
}

bool can_be_utf8(std::string_view bytes) {
  unsigned char previous = 0;
  return std::ranges::none_of(
      bytes, [&previous](unsigned char byte) { return spells_no_character(std::exchange(previous, byte), byte); });
}

// A token without bytes is never allowed.
xgrammar::TokenizerInfo describe_vocabulary(const Tokenizer& tokenizer, int32_t vocab,
                                            const std::vector<TokenId>& eos_tokens) {
  std::vector<std::string> tokens(vocab);
  for (TokenId id = 0; id < vocab; ++id) {
    const std::string_view bytes = tokenizer.token_bytes(id);
    const bool is_text = !tokenizer.is_special(id) || is_thinking_tag(bytes) || is_call_tag(bytes);
    if (is_text && can_be_utf8(bytes)) tokens[id] = bytes;
  }
  return {tokens, xgrammar::VocabType::RAW, vocab, eos_tokens};
}

}  // namespace

struct Grammars::Shared {
  // Masks are worked out when an answer first reaches their state, as most states of a large schema are never reached.
  explicit Shared(const xgrammar::TokenizerInfo& vocabulary)
      : compiler(vocabulary, /*max_threads=*/1, /*cache_enabled=*/true, kSharedMaskBytes,
                 /*enable_dynamic_compilation=*/true) {}

  xgrammar::GrammarCompiler compiler;
  std::mutex mutex;
  std::list<std::pair<std::string, Grammar>> latest;  // by source, the last used first
};

Grammars::Grammars(const Tokenizer& tokenizer, int32_t vocab, const std::vector<TokenId>& eos_tokens)
    : shared_(std::make_shared<Shared>(describe_vocabulary(tokenizer, vocab, eos_tokens))) {}

Grammar Grammars::compile(const std::string& source) const {
  auto& latest = shared_->latest;
  std::unique_lock lock(shared_->mutex);
  if (const auto found = std::ranges::find(latest, source, &std::pair<std::string, Grammar>::first);
      found != latest.end()) {
    latest.splice(latest.begin(), latest, found);
    return found->second;
  }
  lock.unlock();

  Grammar grammar;
  last_warning.clear();
  try {
    grammar.compiled = std::make_shared<xgrammar::CompiledGrammar>(shared_->compiler.CompileStructuralTag(source));
  } catch (const std::exception& error) {
    fail_input("{}", short_line(error.what()));
  }
  grammar.unenforced = short_line(last_warning);

  lock.lock();
  latest.emplace_front(source, grammar);
  if (latest.size() > kRememberedGrammars) latest.pop_back();
  return grammar;
}

GrammarState::GrammarState(const Grammar& grammar, std::span<const TokenId> generated)
    : matcher_(std::make_unique<xgrammar::GrammarMatcher>(*grammar.compiled)),
      token_bytes_(grammar.compiled->GetTokenizerInfo().GetDecodedVocab()),
      mask_(xgrammar::GetBitmaskSize(grammar.compiled->GetTokenizerInfo().GetVocabSize())) {
  for (const TokenId token : generated) add_generated(token);
}

GrammarState::GrammarState(GrammarState&& other) noexcept = default;
GrammarState& GrammarState::operator=(GrammarState&& other) noexcept = default;
GrammarState::~GrammarState() = default;

void GrammarState::add_generated(TokenId token) {
  over_ = over_ || !matcher_->AcceptToken(token) || matcher_->IsTerminated();
  if (!over_) last_byte_ = token_bytes_[token].back();
}

std::span<const uint32_t> GrammarState::allowed_tokens() {
  if (over_) {
    std::ranges::fill(mask_, 0);
  } else {
    int64_t words = std::ssize(mask_);
    DLTensor tensor{
        .data = mask_.data(), .device = {kDLCPU, 0}, .ndim = 1, .dtype = xgrammar::GetBitmaskDLType(), .shape = &words};
    matcher_->FillNextTokenBitmask(&tensor);
    for (size_t token = 0; last_byte_ >= 0xE0 && token < token_bytes_.size(); ++token) {
      if (spells_no_character(last_byte_, token_bytes_[token][0])) mask_[token / 32] &= ~(1U << (token % 32));
    }
  }
  if (std::ranges::all_of(mask_, [](uint32_t word) { return word == 0; })) {
    for (const int token : matcher_->GetStopTokenIds()) mask_[token / 32] |= 1U << (token % 32);
  }
  return mask_;
}

}  // namespace stoker

// tools/get-xgrammar builds the library to report through these two.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  stoker::fail("{}", message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& message) {
  stoker::last_warning = message;
}

}  // namespace xgrammar
