#include "worker/text/chat_template.h"

#include <optional>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/units.h"
#include "worker/text/jinja/budget.h"
#include "worker/text/jinja/from_json.h"
#include "worker/text/jinja/interpreter.h"
#include "worker/text/jinja/parser.h"
#include "worker/text/tokenizer_config.h"
#include "worker/text/utf8.h"

namespace stoker {
namespace {

using jinja::Value;

// A rendering may cost this much, and this many times what it cost to take in the request.
constexpr uint64_t kBaseBudget = 64 * kMiB;
constexpr uint64_t kBudgetPerRequestUnit = 64;

struct Program {
  std::string source;
  jinja::Block block;
  std::string failure;  // why the source cannot be parsed, if it cannot
};

Program compile(std::string source, const fs::path& file) {
  try {
    jinja::Block block = jinja::parse(source);
    return {std::move(source), std::move(block)};
  } catch (const Error& error) {
    log_warning("cannot read the chat template in {}, so only completions will work: {}", file.string(), error.what());
    return {.failure =
                formatted("cannot read the model's chat template in {}: {}", file.filename().string(), error.what())};
  }
}

std::optional<Program> load_program(const fs::path& folder, const fs::path& file, const JsonNode& in_config,
                                    std::string_view name) {
  if (is_listed(folder / file)) {
    std::string source = read_file(folder / file);
    if (source.starts_with(kByteOrderMark)) source.erase(0, kByteOrderMark.size());
    return compile(std::move(source), folder / file);
  }
  const fs::path config = folder / "tokenizer_config.json";
  if (in_config.is_text()) return name == "default" ? std::optional(compile(in_config.text(), config)) : std::nullopt;
  for (const JsonNode& entry : in_config.elements_if_any()) {
    if (entry["name"].text() == name) return compile(entry["template"].text(), config);
  }
  return std::nullopt;
}

// Returns what that cost, as the measure of the request's size.
uint64_t add_request(const Json& messages, const Json& tools, const Json& variables, jinja::Members& into) {
  const jinja::Budget meter(UINT64_MAX);
  if (!variables.is_null()) {
    const Value extra = jinja::from_json(variables);
    into.insert(into.end(), extra.members().begin(), extra.members().end());
  }
  into.emplace_back(Value::string("messages"), jinja::from_json(messages));
  into.emplace_back(Value::string("tools"), jinja::from_json(tools));
  return meter.spent();
}

}  // namespace

struct ChatTemplate::Parts {
  std::optional<Program> ordinary;
  std::optional<Program> for_tools;
  jinja::Members variables;  // before the request's

  const std::optional<Program>& program(bool with_tools) const {
    return with_tools && for_tools ? for_tools : ordinary;
  }
};

ChatTemplate ChatTemplate::load(const fs::path& folder) {
  const TokenizerConfig config = TokenizerConfig::load(folder);
  auto parts = std::make_unique<Parts>();
  parts->ordinary = load_program(folder, "chat_template.jinja", config.chat_template, "default");
  parts->for_tools = load_program(folder, "additional_chat_templates/tool_use.jinja", config.chat_template, "tool_use");
  parts->variables = {{Value::string("add_generation_prompt"), Value::boolean(true)},
                      {Value::string("documents"), Value::none()}};
  for (const auto& [name, token] : config.named_tokens) {
    parts->variables.emplace_back(Value::string(name), Value::string(token));
  }
  return ChatTemplate(std::move(parts));
}

ChatTemplate::ChatTemplate(std::unique_ptr<const Parts> parts) : parts_(std::move(parts)) {}
ChatTemplate::ChatTemplate(ChatTemplate&& other) noexcept = default;
ChatTemplate& ChatTemplate::operator=(ChatTemplate&& other) noexcept = default;
ChatTemplate::~ChatTemplate() = default;

MarkedText ChatTemplate::render(const Json& messages, const Json& tools, const Json& variables) const {
  const std::optional<Program>& program = parts_->program(!tools.is_null());
  if (!program) fail_input("this model has no chat template; use /v1/completions, or add a chat_template.jinja");
  if (!program->failure.empty()) fail_input("{}", program->failure);
  jinja::Members all = parts_->variables;
  const uint64_t request_units = add_request(messages, tools, variables, all);
  try {
    return jinja::render(program->block, all, kBaseBudget + kBudgetPerRequestUnit * request_units);
  } catch (const Error& error) {
    fail_input("the model's chat template cannot render this chat: {}", error.what());
  }
}

std::string_view ChatTemplate::source() const {
  const std::optional<Program>& program = parts_->program(true);
  return program ? program->source : std::string_view();
}

}  // namespace stoker
