#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "worker/text/token.h"

namespace stoker {

enum class Endpoint : uint8_t { kChat, kCompletion, kResponses };

// How a model writes a tool call.
enum class ToolFormat : uint8_t {
  kNone,
  kTagged,  // Qwen: JSON between <tool_call> and </tool_call>, any number of times
  kBare,    // Llama 3: the whole answer is JSON objects, joined by semicolons
  kXml,     // Qwen3-Coder: <function=NAME> and <parameter=NAME> elements between the same tags as kTagged
};

// Whether an answer begins with thoughts, which end at </think>.
enum class Thinking : uint8_t {
  kNever,
  kIfOpened,  // if it begins with <think>
  kAlways,    // the prompt ends with <think>
};

// What reading a call needs to know of its tool. The XML format writes strings without quotes, so only the schema tells
// the string "1" from the number.
struct ToolSignature {
  std::string name;
  std::vector<std::string> text_parameters;
  std::vector<std::string> nullable_parameters;  // those of them for which `null` is no string
  static auto fields(auto& m) { return std::tie(m.name, m.text_parameters, m.nullable_parameters); }
};

struct LogitBias {
  TokenId token = 0;
  float bias = 0;
  static auto fields(auto& m) { return std::tie(m.token, m.bias); }
};

// How the choices of a request pick their tokens. kernels/common/sampling.h says what the first five mean.
struct SamplingRule {
  float temperature = 0;
  float top_p = 1;
  float min_p = 0;
  int32_t top_k = 0;
  int32_t top_logprobs = 0;
  float presence_penalty = 0;  // these two count generated tokens
  float frequency_penalty = 0;
  float repetition_penalty = 1;  // this one the prompt's too
  std::vector<LogitBias> biases;
  static auto fields(auto& m) {
    return std::tie(m.temperature, m.top_p, m.min_p, m.top_k, m.top_logprobs, m.presence_penalty, m.frequency_penalty,
                    m.repetition_penalty, m.biases);
  }
};

struct ChoicePlan {
  uint64_t seed = 0;
  int32_t max_tokens = 0;
  static auto fields(auto& m) { return std::tie(m.seed, m.max_tokens); }
};

// All of a request but its prompts, checked and with every default filled in, so that any instance answers alike.
struct Plan {
  Endpoint endpoint = Endpoint::kChat;
  uint64_t nonce = 0;
  int64_t created = 0;
  std::string model;

  std::vector<ChoicePlan> choices;  // those of the first prompt, then those of the second...
  int32_t choices_per_prompt = 1;
  SamplingRule sampling;

  std::vector<TokenId> eos_tokens;
  std::vector<std::string> stop_strings;
  ToolFormat tool_format = ToolFormat::kNone;
  bool single_tool_call = false;

  bool streamed = false;
  bool streams_usage = false;
  bool returns_logprobs = false;
  bool returns_token_ids = false;

  std::vector<ToolSignature> tools;
  Thinking thinking = Thinking::kNever;
  std::string grammar;              // for Grammars::compile(); empty if the answer is free
  std::vector<std::string> echoes;  // the text of each prompt, if the answers repeat it
  bool only_echoes = false;         // the one token that each choice generates is not part of the answer
  std::string settings;             // of /v1/responses: the members of the request that the response repeats

  bool scores_prompts() const { return returns_logprobs && !echoes.empty(); }

  static auto fields(auto& m) {
    return std::tie(m.endpoint, m.nonce, m.created, m.model, m.choices, m.choices_per_prompt, m.sampling, m.eos_tokens,
                    m.stop_strings, m.tool_format, m.single_tool_call, m.streamed, m.streams_usage, m.returns_logprobs,
                    m.returns_token_ids, m.tools, m.thinking, m.grammar, m.echoes, m.only_echoes, m.settings);
  }
};

std::string encode_plan(const Plan& plan);
Plan decode_plan(std::string bytes);

}  // namespace stoker
