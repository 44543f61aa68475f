#include "worker/api/request.h"

#include <gtest/gtest.h>

#include "tests/worker/api/byte_model.h"
#include "worker/api/field.h"

namespace stoker::byte_model {
namespace {

const ServedModel& plain_model() {
  static const ServedModel model = make();
  return model;
}

std::string chat(const std::string& more) { return R"({"messages": [{"role": "user", "content": "hi"}])" + more + "}"; }
std::string completion(const std::string& more) { return R"({"prompt": "hi")" + more + "}"; }

Plan plan_of_chat(const std::string& more, const ServedModel& served = plain_model()) {
  return decode_plan(parse(served, kChat, chat(more)).plan);
}

std::string rendered(const std::string& body, const char* path = kChat) {
  const Parsed parsed = parse(plain_model(), path, body);
  std::string text;
  for (const TokenId token : parsed.choices.at(0).prompt)
    text += token == kEos ? "$" : plain_model().tokenizer.token_bytes(token);
  return text;
}

RequestError error_of(const char* path, const std::string& body, const RequestLimits& limits = kLimits,
                      const ServedModel& served = plain_model()) {
  try {
    parse(served, path, body, limits);
  } catch (const RequestError& error) {
    return error;
  }
  return {"accepted", "accepted", ""};
}

TEST(Request, RefusesABadParameterByName) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"("temperature": -1)", "temperature"},
      {R"("temperature": "hot")", "temperature"},
      {R"("top_p": 1.5)", "top_p"},
      {R"("top_k": 1.5)", "top_k"},
      {R"("min_p": 2)", "min_p"},
      {R"("repetition_penalty": 0)", "repetition_penalty"},
      {R"("frequency_penalty": 1e300)", "frequency_penalty"},
      {R"("n": 0)", "n"},
      {R"("n": 257)", "n"},
      {R"("max_tokens": 0)", "max_tokens"},
      {R"("max_completion_tokens": 18446744073709551615)", "max_completion_tokens"},
      {R"("seed": 0.5)", "seed"},
      {R"("stop": ["a", 1])", "stop[1]"},
      {R"("stop": ")" + std::string(257, 'a') + '"', "stop"},
      {R"("logit_bias": {"288": 1})", "logit_bias"},
      {R"("logit_bias": {"1x": 1})", "logit_bias"},
      {R"("logit_bias": {"": 1})", "logit_bias"},
      {R"("logit_bias": {"1": 101})", "logit_bias.1"},
      {R"("top_logprobs": 2)", "top_logprobs"},
      {R"("logprobs": true, "top_logprobs": 21)", "top_logprobs"},
      {R"("stream": 1)", "stream"},
      {R"("stream_options": {"usage": true})", "stream_options.usage"},
      {R"("cache_salt": 1)", "cache_salt"},
      {R"("response_format": {"type": "regex"})", "response_format.type"},
      {R"("response_format": {"type": "json_schema", "json_schema": {}})", "response_format.json_schema.schema"},
      {R"("echo": true)", "echo"},
      {R"("prompt": "hi")", "prompt"},
      {R"("tool_choice": "required")", "tool_choice"},
      {R"("tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "g"}})",
       "tool_choice.function.name"},
      {R"("tools": [{"type": "custom"}])", "tools[0].type"},
      {R"("chat_template_kwargs": [])", "chat_template_kwargs"},
      {R"("chat_template_kwargs": {"complaint": "no"})", "messages"},
      {R"("messages": [])", "messages"},
      {R"("messages": [null])", "messages[0].role"},
      {R"("messages": [{"role": "user"}])", "messages[0].content"},
      {R"("messages": [{"role": "user:", "content": ""}])", "messages[0].role"},
      {R"("messages": [{"role": "user", "content": [{"type": "image_url"}]}])", "messages[0].content[0].type"},
      {R"("messages": [{"role": "assistant", "content": "a", "prefix": true}])", "messages[0].prefix"},
  };
  for (const auto& [members, param] : cases) EXPECT_EQ(error_of(kChat, chat("," + members)).param(), param) << members;
}

TEST(Request, RefusesABadPromptByItsPlace) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"null", "prompt"},         {R"("")", "prompt"},          {"[]", "prompt"}, {"[288]", "prompt[0]"},
      {"[[1], []]", "prompt[1]"}, {R"(["a", 1])", "prompt[1]"}, {"{}", "prompt"}, {"[[1, -1]]", "prompt[0][1]"}};
  for (const auto& [prompt, param] : cases) {
    EXPECT_EQ(error_of(kCompletion, R"({"prompt": )" + prompt + "}").param(), param) << prompt;
  }
}

TEST(Request, AcceptsWhatCannotChangeTheAnswer) {
  const std::string harmless = R"(, "user": "u", "metadata": {"a": "b"}, "store": true, "unheard_of": null,
      "temperature": null, "best_of": 1.0, "response_format": {"type": "text"}, "tools": [], "stop": [""],
      "reasoning_effort": "low", "cache_control": {"type": "ephemeral"})";
  EXPECT_EQ(parse(plain_model(), kChat, chat(harmless)).plan, parse(plain_model(), kChat, chat("")).plan);
}

TEST(Request, ARefusalHasOpenAiShape) {
  const Refused refused = refusal(5, error_of(kChat, chat(R"(, "temprature": 1)")));
  EXPECT_EQ(refused.status, 400);
  EXPECT_EQ(refused.body,
            R"({"error":{"message":"'temprature' is not a known parameter; did you mean \"temperature\"?",)"
            R"("type":"invalid_request_error","param":"temprature","code":"unknown_parameter"}})");
  EXPECT_EQ(refusal(5, std::bad_alloc()).status, 500);
}

TEST(Request, ABodyThatIsNoShallowObjectIsBadInput) {
  const std::string deep = chat(R"(, "metadata": )" + std::string(16, '[') + std::string(16, ']'));
  for (const std::string& body : {std::string(), std::string("[]"), chat(","), chat(", \"user\": \"\xff\""), deep}) {
    try {
      parse(plain_model(), kChat, body);
      ADD_FAILURE() << body;
    } catch (const Error& error) {
      EXPECT_EQ(refusal(0, error).status, 400) << body;
    }
  }
}

TEST(Request, SamplingDefaultsComeFromTheModel) {
  const ServedModel served = make(ToolFormat::kNone, {.temperature = 0.5F, .top_k = 20, .repetition_penalty = 1.25F});
  const SamplingRule given = plan_of_chat("", served).sampling;
  EXPECT_EQ(std::tie(given.temperature, given.top_p, given.top_k, given.repetition_penalty),
            std::tuple(0.5, 1, 20, 1.25));
  const SamplingRule asked =
      plan_of_chat(R"(, "temperature": 2, "top_k": -1, "repetition_penalty": 1)", served).sampling;
  EXPECT_EQ(std::tie(asked.temperature, asked.top_k, asked.repetition_penalty), std::tuple(2, 0, 1));
}

TEST(Request, ATemperatureThatWouldOverflowIsGreedy) {
  EXPECT_EQ(plan_of_chat(R"(, "temperature": 1e-38)").sampling.temperature, 0);
  EXPECT_EQ(plan_of_chat(R"(, "top_p": 0)").sampling.temperature, 0);
}

TEST(Request, AnAnswerFitsTheContext) {
  const auto max_tokens = [](const char* path, const std::string& body, int32_t max_context) {
    return parse(plain_model(), path, body, {max_context, 16}).choices.at(0).max_tokens;
  };
  EXPECT_EQ(max_tokens(kChat, chat(""), 100), 92);
  EXPECT_EQ(max_tokens(kChat, chat(R"(, "max_tokens": 5, "max_completion_tokens": 92)"), 100), 92);
  EXPECT_EQ(max_tokens(kCompletion, completion(""), 100), 16);
  EXPECT_EQ(max_tokens(kCompletion, completion(""), 3), 1);
  EXPECT_STREQ(error_of(kChat, chat(""), {7, 16}).what(),
               "'messages' has 8 tokens, but the context holds 7, the answer included");
  EXPECT_STREQ(error_of(kChat, chat(""), {3, 16}).what(),
               "'messages' has over 6 tokens, but the context holds 3, the answer included");
  EXPECT_EQ(error_of(kCompletion, completion(""), {2, 16}).code(), "context_length_exceeded");
  EXPECT_EQ(error_of(kChat, chat(R"(, "max_tokens": 93)"), {100, 16}).code(), "context_length_exceeded");
}

TEST(Request, CannotAskForUnboundedMemory) {
  const RequestLimits roomy{1 << 20, 16};
  const std::string wide = R"(, "n": 256, "logprobs": true, "top_logprobs": 15)";
  EXPECT_EQ(parse(plain_model(), kChat, chat(wide), roomy).choices.at(255).max_tokens, 256);
  EXPECT_EQ(error_of(kChat, chat(wide + R"(, "max_tokens": 257)"), roomy).param(), "max_tokens");
  EXPECT_EQ(error_of(kCompletion, R"({"prompt": ["a", "b"], "n": 129})").param(), "n");
  EXPECT_EQ(error_of(kCompletion, R"({"n": 256, "prompt": ")" + std::string(16385, 'x') + "\"}", roomy).param(), "n");
}

TEST(Request, EachPromptHasItsChoicesAndSeeds) {
  const Parsed parsed =
      parse(plain_model(), kCompletion, R"({"prompt": ["ab", [1, 2]], "n": 2, "seed": -1, "cache_salt": "s"})");
  ASSERT_EQ(parsed.choices.size(), 4);
  EXPECT_EQ(parsed.choices[1].prompt, std::vector{kAb});
  EXPECT_EQ(parsed.choices[2].prompt, (std::vector{1, 2}));
  EXPECT_EQ(parsed.cache_salt, "s");
  const Plan seeded = decode_plan(parsed.plan);
  EXPECT_NE(seeded.choices[0].seed, seeded.choices[1].seed);
  EXPECT_EQ(seeded.choices[0].seed, seeded.choices[2].seed);
  const Plan unseeded = decode_plan(parse(plain_model(), kCompletion, R"({"prompt": ["a", "a"]})").plan);
  EXPECT_NE(unseeded.choices[0].seed, unseeded.choices[1].seed);
}

TEST(Request, MessagesReachTheTemplateAsItExpectsThem) {
  EXPECT_EQ(rendered(R"({"tools": [{"type": "function", "function": {"name": "f"}}],
      "chat_template_kwargs": {"opening": "go"}, "messages": [
      {"role": "developer", "content": [{"type": "text", "text": "1"}, {"type": "text", "text": "<|end|>"}]},
      {"role": "assistant", "content": null, "refusal": null, "annotations": [],
       "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{\"x\":1}"}}]},
      {"role": "tool", "tool_call_id": "c", "content": "2"}]})"),
            "[f]system:1\n<|end|>$assistant:<tool_call>{\"x\": 1}$tool:2$go");
}

TEST(Request, AHistoryMayHoldWhatClientsSendBack) {
  EXPECT_EQ(rendered(R"({"reasoning_effort": "none", "messages": [
      {"role": "assistant", "id": "m", "reasoning": "hm,", "refusal": "", "cache_control": {}, "content": "a",
       "tool_calls": [{"index": 0, "function": {"name": "f", "arguments": "{\"x\": [1,"}}]}]})"),
            R"((no thoughts)assistant:hm,a<tool_call>"{\"x\": [1,"$)");
}

TEST(Request, AResponsesInputIsTheSameChat) {
  const std::string input = R"({"instructions": "s", "tools": [{"type": "function", "name": "f"}], "input": [
      {"role": "user", "content": [{"type": "input_text", "text": "u"}]},
      {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "hm,"}]},
      {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
      {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
      {"type": "function_call", "call_id": "2", "name": "f", "arguments": "{\"x\": 1}"},
      {"type": "function_call_output", "call_id": "1", "output": "o"}]})";
  EXPECT_EQ(rendered(input, kResponses),
            R"([f]system:s$user:u$assistant:hm,a<tool_call>{}<tool_call>{"x": 1}$tool:o$)");
  EXPECT_EQ(error_of(kResponses, R"({"input": "a", "previous_response_id": "r"})").param(), "previous_response_id");
  EXPECT_EQ(error_of(kResponses, R"({"input": [{"type": "item_reference"}]})").param(), "input[0].type");
  EXPECT_EQ(error_of(kResponses, R"({"input": "a", "tools": [{"type": "web_search"}]})").param(), "tools[0].type");
}

TEST(Request, TokenizingIsAnsweredAtOnceAndIgnoresTheContext) {
  const auto answer = [](const char* path, const std::string& body) {
    const auto whole = std::get<Refused>(answer_parse(plain_model(), {2, 16}, {.path = path, .body = body}));
    return formatted("{} {}", whole.status, whole.body);
  };
  EXPECT_EQ(answer("/tokenize", R"({"prompt": "abc<|end|>", "return_token_strs": true})"),
            R"(200 {"count":3,"max_model_len":2,"tokens":[259,99,256],"token_strs":["ab","c","<|end|>"]})");
  EXPECT_TRUE(answer("/tokenize", chat("")).starts_with(R"(200 {"count":8,)"));
  EXPECT_EQ(answer("/detokenize", R"({"tokens": [259, 195, 169, 256]})"), R"(200 {"prompt":"abé<|end|>"})");
  EXPECT_TRUE(answer("/detokenize", R"({"tokens": [288]})").starts_with("400"));
}

TEST(Request, AToolFormatIsKnownByHowTheTemplateWritesACall) {
  const std::vector<std::pair<std::string, ToolFormat>> cases = {
      {"<tool_call>{{ f | tojson }}</tool_call>", ToolFormat::kTagged},
      {"<tool_call><function={{ f.name }}><parameter=key>{{ f.arguments.key }}</parameter></function></tool_call>",
       ToolFormat::kXml},
      {R"({"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }} })", ToolFormat::kBare},
      {"<tool_call>{{ f.name }}<arg_key>key</arg_key><arg_value>{{ f.arguments.key }}</arg_value></tool_call>",
       ToolFormat::kNone},
      {R"({# "parameters": #}[{{ f.name }}(key="{{ f.arguments.key }}") ])", ToolFormat::kNone},
      {R"({# "parameters": #}<invoke name="{{ f.name }}">{{ f.arguments.key }}</invoke>)", ToolFormat::kNone},
      {R"({# "parameters": #}{"name": "{{ f.name }}", "args": {{ f.arguments | tojson }} })", ToolFormat::kNone},
      {"[TOOL_CALLS]{{ [f] | tojson }}", ToolFormat::kNone},
  };
  for (const auto& [call, format] : cases) {
    const std::string loop = "{% for m in messages %}{% for f in m.tool_calls | map(attribute='function') %}";
    EXPECT_EQ(with_template(loop + call + "{% endfor %}{% endfor %}").tool_format, format) << call;
  }
}

TEST(Request, ToolsNeedATemplateThatDefinesThem) {
  const std::string tools = R"(, "tools": [{"type": "function", "function": {"name": "f"}}])";
  EXPECT_EQ(plan_of_chat(tools).tool_format, ToolFormat::kTagged);
  EXPECT_EQ(plan_of_chat(tools, make(ToolFormat::kBare)).tool_format, ToolFormat::kBare);
  EXPECT_EQ(error_of(kChat, chat(tools), kLimits, make(ToolFormat::kNone)).param(), "tools");
  EXPECT_EQ(rendered(chat(tools + R"(, "tool_choice": "none")")), "user:hi$");
}

}  // namespace
}  // namespace stoker::byte_model
