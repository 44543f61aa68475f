#include "worker/api/parameters.h"

#include <array>
#include <charconv>
#include <limits>

#include "base/text.h"
#include "kernels/common/sampling.h"

namespace stoker {
namespace {

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopBytes = 256;
constexpr size_t kMaxBiases = 1024;
// Below this, a temperature would overflow the logits and a top_p would round away. Both mean the likeliest token.
constexpr float kGreedyBelow = 1e-5F;

struct Unsupported {
  const char* name;
  const char* neutral;  // the JSON value that asks for nothing
};

// Parameters of OpenAI's and vLLM's APIs that clients often send with their default values.
constexpr auto kUnsupported = std::to_array<Unsupported>({
    {"add_generation_prompt", "true"},
    {"audio", "null"},
    {"background", "false"},
    {"best_of", "1"},
    {"continue_final_message", "false"},
    {"function_call", R"("none")"},
    {"functions", "[]"},
    {"include_stop_str_in_output", "false"},
    {"length_penalty", "1"},
    {"max_tool_calls", "null"},
    {"min_tokens", "0"},
    {"modalities", R"(["text"])"},
    {"prediction", "null"},
    {"prompt_logprobs", "null"},
    {"skip_special_tokens", "true"},
    {"stop_token_ids", "[]"},
    {"suffix", R"("")"},
    {"truncation", R"("disabled")"},
    {"use_beam_search", "false"},
    {"verbosity", R"("medium")"},
    {"web_search_options", "null"},
});

constexpr std::string_view kHarmless =
    "user metadata client_metadata store safety_identifier service_tier prompt_cache_key prompt_cache_retention "
    "prompt_cache_options cache_control cache_prompt";
constexpr std::string_view kOfAll =
    "model temperature top_p top_k min_p presence_penalty frequency_penalty repetition_penalty logit_bias seed stop "
    "stream stream_options ignore_eos cache_salt";
constexpr std::string_view kWithChoices =
    "max_tokens max_completion_tokens n logprobs return_token_ids response_format echo";
constexpr std::string_view kWithTemplate =
    "top_logprobs tools tool_choice parallel_tool_calls chat_template_kwargs reasoning";
constexpr std::string_view kOfResponses =
    "input instructions max_output_tokens text include previous_response_id conversation prompt";

std::vector<std::string> known_parameters(Endpoint endpoint) {
  std::vector<std::string> names;
  const auto add = [&names](std::initializer_list<std::string_view> lists) {
    for (const std::string_view list : lists) {
      for (const std::string_view name : split(list, ' ')) names.emplace_back(name);
    }
  };
  if (endpoint == Endpoint::kChat) add({kWithChoices, kWithTemplate, "messages reasoning_effort"});
  if (endpoint == Endpoint::kCompletion) add({kWithChoices, "prompt reasoning_effort"});
  if (endpoint == Endpoint::kResponses) add({kWithTemplate, kOfResponses});
  add({kOfAll, kHarmless});
  for (const Unsupported& parameter : kUnsupported) names.emplace_back(parameter.name);
  return names;
}

std::vector<LogitBias> read_biases(const Field& field, int32_t vocab) {
  const std::vector<std::string> keys = field.keys();
  if (keys.size() > kMaxBiases) field.refuse(formatted("has {} entries, and the limit is {}", keys.size(), kMaxBiases));
  std::vector<LogitBias> biases;
  for (const std::string& key : keys) {
    TokenId token = -1;
    const char* end = key.data() + key.size();
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0 || token >= vocab) {
      field.refuse(formatted("must have token ids from 0 to {} as its keys", vocab - 1));
    }
    biases.push_back({token, field[key].number(-100, 100)});
  }
  return biases;
}

SamplingRule read_sampling(const ServedModel& model, const Field& body) {
  const GenerationDefaults& defaults = model.generation;
  SamplingRule rule{
      .temperature = body["temperature"].number_or(defaults.temperature.value_or(1), 0, 2),
      .top_p = body["top_p"].number_or(defaults.top_p.value_or(1), 0, 1),
      .min_p = body["min_p"].number_or(defaults.min_p.value_or(0), 0, 1),
      .top_k = body["top_k"].integer_or(defaults.top_k.value_or(0), -1, std::numeric_limits<int32_t>::max()),
      .presence_penalty = body["presence_penalty"].number_or(0, -2, 2),
      .frequency_penalty = body["frequency_penalty"].number_or(0, -2, 2),
      .repetition_penalty = body["repetition_penalty"].number_or(defaults.repetition_penalty.value_or(1), 0.1, 10),
      .biases = read_biases(body["logit_bias"], model.vocab),
  };
  if (rule.temperature < kGreedyBelow || rule.top_p < kGreedyBelow) rule.temperature = 0;
  if (rule.top_k < 0 || rule.top_k >= model.vocab) rule.top_k = 0;
  return rule;
}

// A chat asks with a flag and a count, a completion with the count alone.
void read_logprobs(const Field& body, Plan& plan) {
  const bool chat = plan.endpoint == Endpoint::kChat;
  const Field count = body[chat ? "top_logprobs" : "logprobs"];
  plan.sampling.top_logprobs = count.integer_or(0, 0, kMaxTopLogprobs);
  plan.returns_logprobs = chat ? body["logprobs"].flag_or(false) : static_cast<bool>(count);
  if (plan.sampling.top_logprobs > 0 && !plan.returns_logprobs) count.refuse("needs 'logprobs' to be true");
}

std::vector<std::string> read_stop_strings(const Field& stop) {
  std::vector<std::string> strings;
  const auto add = [&strings](const Field& field) {
    const std::string& text = field.text();
    if (text.size() > kMaxStopBytes) {
      field.refuse(formatted("has {} bytes, and the limit is {}", text.size(), kMaxStopBytes));
    }
    if (!text.empty()) strings.push_back(text);
  };
  if (stop.is_text()) {
    add(stop);
  } else if (stop.size() > kMaxStopStrings) {
    stop.refuse(formatted("has {} strings, and the limit is {}", stop.size(), kMaxStopStrings));
  } else {
    for (size_t i = 0; i < stop.size(); ++i) add(stop.item(i));
  }
  return strings;
}

bool read_stream_options(const Field& options) {
  options.allow_members({"include_usage", "include_obfuscation", "continuous_usage_stats"});
  options["continuous_usage_stats"].allow_only("false");
  return options["include_usage"].flag_or(false);
}

}  // namespace

Plan read_parameters(const ServedModel& model, Endpoint endpoint, const Field& body) {
  body.allow_members(known_parameters(endpoint));
  for (const Unsupported& parameter : kUnsupported) body[parameter.name].allow_only(parameter.neutral);
  if (endpoint == Endpoint::kChat) body["echo"].allow_only("false");
  if (endpoint == Endpoint::kResponses) body["top_logprobs"].allow_only("0");

  Plan plan{
      .endpoint = endpoint,
      .sampling = read_sampling(model, body),
      .stop_strings = read_stop_strings(body["stop"]),
      .single_tool_call = !body["parallel_tool_calls"].flag_or(true),
      .streamed = body["stream"].flag_or(false),
      .streams_usage = read_stream_options(body["stream_options"]),
      .returns_token_ids = body["return_token_ids"].flag_or(false),
  };
  if (!body["ignore_eos"].flag_or(false)) plan.eos_tokens = model.eos_tokens;
  read_logprobs(body, plan);
  return plan;
}

}  // namespace stoker
