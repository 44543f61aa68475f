#include "worker/model/config.h"

#include <algorithm>
#include <array>
#include <limits>

#include "base/format.h"
#include "base/text.h"
#include "worker/model/families/families.h"
#include "worker/model/families/parts.h"
#include "worker/model/files.h"
#include "worker/model/quantization_config.h"

namespace stoker {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view class_name;
  Architecture (*read)(const JsonNode& config);
};

constexpr std::array kFamilies{
    Family{"gemma3", "Gemma3ForConditionalGeneration", families::gemma3},
    Family{"gemma3_text", "Gemma3ForCausalLM", families::gemma3_text},
    Family{"llama", "LlamaForCausalLM", families::llama},
    Family{"ministral", "MinistralForCausalLM", families::mistral},
    Family{"mistral", "MistralForCausalLM", families::mistral},
    Family{"qwen2", "Qwen2ForCausalLM", families::qwen2},
    Family{"qwen3", "Qwen3ForCausalLM", families::qwen3},
    Family{"qwen3_moe", "Qwen3MoeForCausalLM", families::qwen3_moe},
};

const Family& find_family(const JsonNode& config) {
  const JsonNode type = config["model_type"];
  const auto* family = std::ranges::find(kFamilies, type ? type.text() : "", &Family::model_type);
  if (family == kFamilies.end()) {
    std::vector<std::string> names(kFamilies.size());
    std::ranges::transform(kFamilies, names.begin(), &Family::model_type);
    type.refuse(formatted("only these architectures are supported: {}", join(names, ", ")));
  }
  const JsonNode classes = config["architectures"];
  for (const JsonNode& name : classes.elements_if_any()) {
    const auto* named = std::ranges::find(kFamilies, name.text(), &Family::class_name);
    if (named == kFamilies.end() || named->read != family->read) {
      classes.refuse(formatted("only {} is supported", family->class_name));
    }
  }
  return *family;
}

void add_eos_tokens(std::vector<int32_t>& tokens, const JsonNode& ids, int vocab) {
  if (!ids) return;
  for (const JsonNode& id : ids.is_list() ? ids.elements() : std::vector{ids}) {
    // An id outside the vocabulary is a way to say that there is none.
    const auto token = static_cast<int32_t>(id.integer(-1, std::numeric_limits<int32_t>::max()));
    if (token >= 0 && token < vocab && std::ranges::count(tokens, token) == 0) tokens.push_back(token);
  }
}

}  // namespace

Architecture parse_architecture(const JsonNode& config) {
  Architecture architecture = find_family(config).read(config);
  const JsonNode file = config["transformers_weights"];
  if (file && file.text() != kWeightsFile && file.text() != kShardIndexFile) {
    file.refuse(formatted("only {} and {} are read", kWeightsFile, kShardIndexFile));
  }
  architecture.fp8_files =
      declares_fp8_files(config["quantization_config"].or_else(config["text_config"]["quantization_config"]));
  return architecture;
}

GenerationDefaults parse_generation_defaults(const JsonNode& generation_config, const JsonNode& config, int vocab) {
  const auto number = [&](const std::string& key, double min, double max) -> std::optional<float> {
    const JsonNode node = generation_config[key];
    return node ? std::optional(static_cast<float>(node.number(min, max))) : std::nullopt;
  };
  GenerationDefaults result;
  add_eos_tokens(result.eos_tokens, generation_config["eos_token_id"], vocab);
  add_eos_tokens(result.eos_tokens, config["eos_token_id"].or_else(config["text_config"]["eos_token_id"]), vocab);
  result.temperature = number("temperature", 0, 100);
  if (const JsonNode sampled = generation_config["do_sample"]; sampled && !sampled.flag()) result.temperature = 0;
  result.top_p = number("top_p", 0, 1);
  result.min_p = number("min_p", 0, 1);
  result.repetition_penalty = number("repetition_penalty", 0.01, 100);
  if (const JsonNode top_k = generation_config["top_k"]) {
    result.top_k = std::max(0, static_cast<int32_t>(top_k.integer(-1, families::kMaxWidth)));
  }
  return result;
}

}  // namespace stoker
