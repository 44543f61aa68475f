// Puts worker/text at the disposal of the Python tests. Answers each line of JSON on standard input with one line:
// {"result": ...} or {"error": "..."}.

#include <iostream>
#include <optional>
#include <string>

#include "base/error.h"
#include "base/json.h"
#include "worker/text/chat_template.h"
#include "worker/text/detokenizer.h"

namespace stoker {
namespace {

Json describe(const Tokenizer& tokenizer) {
  std::vector<TokenId> special;
  for (TokenId id = 0; id < tokenizer.vocabulary_size(); ++id) {
    if (tokenizer.is_special(id)) special.push_back(id);
  }
  return {{"size", tokenizer.vocabulary_size()}, {"eos", tokenizer.eos_token().value_or(-1)}, {"special", special}};
}

// The piece that each token gives, and then the flush.
Json stream(const Tokenizer& tokenizer, const Json& request) {
  using Start = Detokenizer::Start;
  Detokenizer detokenizer(tokenizer, request.contains("continuation") ? Start::kContinuation : Start::kNewText);
  Json pieces = Json::array();
  for (const Json& id : request.at("ids")) pieces.push_back(detokenizer.push(id));
  pieces.push_back(detokenizer.flush());
  return pieces;
}

class Probe {
 public:
  Json answer(const Json& request) {
    const std::string action = request.at("action");
    if (action == "load_tokenizer") {
      return describe(tokenizer_.emplace(Tokenizer::load(request.at("folder").get<std::string>())));
    }
    if (action == "load_template") {
      return std::string(template_.emplace(ChatTemplate::load(request.at("folder").get<std::string>())).source());
    }
    if (action == "encode")
      return tokenizer_.value().encode(request.at("text").get<std::string>(), request.at("framed"));
    if (action == "stream") return stream(tokenizer_.value(), request);
    if (action == "fits") {
      return tokenizer_.value()
          .encode(MarkedText(request.at("text").get<std::string>()), false, request.at("most"))
          .has_value();
    }
    const MarkedText chat =
        template_.value().render(request.at("messages"), request.at("tools"), request.at("variables"));
    return {{"text", std::string(chat.view())}, {"ids", *tokenizer_.value().encode(chat, false, SIZE_MAX)}};
  }

 private:
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> template_;
};

}  // namespace
}  // namespace stoker

int main() {
  std::ios::sync_with_stdio(false);
  stoker::Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    stoker::Json reply;
    try {
      reply["result"] = probe.answer(stoker::parse_json(line, "the request"));
    } catch (const stoker::Error& error) {
      if (error.kind() != stoker::Error::Kind::kBadInput) throw;
      reply["error"] = error.what();
    }
    // dump() throws on text that is not UTF-8, where to_text() would hide it.
    std::cout << reply.dump() << '\n' << std::flush;
  }
}
