// A request's body, and after a line feed the bytes of its answer.

#include <array>
#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "tests/worker/api/byte_model.h"
#include "worker/api/response.h"

namespace stoker::byte_model {
namespace {

// What is sent must be JSON: parse_json throws if it is not.
void check_sent(std::string_view bytes) {
  for (const std::string_view line : split(bytes, '\n')) {
    if (const size_t at = line.find('{'); at != std::string_view::npos) parse_json(line.substr(at), "a response");
  }
}

void check_answer(const ServedModel& model, const Parsed& parsed, std::string_view answer) {
  for (const auto& [prompt, max_tokens] : parsed.choices) {
    if (prompt.empty() || max_tokens < 1 || std::ssize(prompt) + max_tokens > kLimits.max_context) std::abort();
  }
  ResponseWriter writer(model.tokenizer, open(parsed));
  const std::vector<Sample> scores(parsed.choices.front().prompt.size() - 1);
  for (const char byte : answer) {
    if (writer.choices().front().finished()) return;
    check_sent(writer.add(0, {.chosen = {byte == '$' ? kEos : static_cast<uint8_t>(byte), -1}}, scores).bytes);
  }
}

void try_endpoint(const ServedModel& model, const char* path, std::string_view input) {
  const size_t end = std::min(input.find('\n'), input.size());
  Parsed parsed;
  try {
    parsed = parse(model, path, input.substr(0, end));
  } catch (const Error& error) {
    const Refused refused = refusal(0, error);
    if (refused.status != 400) std::abort();
    check_sent(refused.body);
    return;
  }
  check_answer(model, parsed, input.substr(std::min(end + 1, input.size())));
}

}  // namespace
}  // namespace stoker::byte_model

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stoker::byte_model;
  using stoker::ToolFormat;
  static const std::array models = {make(ToolFormat::kTagged), make(ToolFormat::kBare), make(ToolFormat::kXml)};
  for (const stoker::ServedModel& model : models) {
    for (const char* path : {kChat, kCompletion, kResponses})
      try_endpoint(model, path, {reinterpret_cast<const char*>(data), size});
  }
  return 0;
}
