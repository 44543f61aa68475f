#include "worker/api/response.h"

#include <gtest/gtest.h>

#include <random>

#include "base/format.h"
#include "base/json.h"
#include "base/text.h"
#include "tests/worker/api/byte_model.h"

namespace stoker::byte_model {
namespace {

constexpr const char* kTools =
    R"(, "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": {
    "s": {"type": "string"}, "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}}}])";

const ServedModel& model(ToolFormat tools = ToolFormat::kTagged) {
  static const ServedModel tagged = make(ToolFormat::kTagged);
  static const ServedModel bare = make(ToolFormat::kBare);
  static const ServedModel xml = make(ToolFormat::kXml);
  return tools == ToolFormat::kBare ? bare : tools == ToolFormat::kXml ? xml : tagged;
}

Open open_chat(const std::string& more, ToolFormat tools = ToolFormat::kTagged) {
  return open(parse(model(tools), kChat, R"({"messages": [{"role": "user", "content": "hi"}])" + more + "}"));
}

Open open_completion(const std::string& more) {
  return open(parse(model(), kCompletion, R"({"prompt": "hi")" + more + "}"));
}

// One token for each byte, with '$' for the end of the turn.
std::vector<TokenId> spell(std::string_view text) {
  std::vector<TokenId> tokens;
  for (const char byte : text) tokens.push_back(byte == '$' ? kEos : static_cast<uint8_t>(byte));
  return tokens;
}

Sample sample_of(TokenId token, const Plan& plan) {
  Sample sample{.chosen = {token, -static_cast<float>(token) / 8}, .top_count = plan.sampling.top_logprobs};
  for (int rank = 0; rank < sample.top_count; ++rank)
    sample.top.at(rank) = {'x' + rank, -0.5F * static_cast<float>(rank + 1)};
  return sample;
}

// The body that results if every choice says `text` for as long as it goes on.
std::string answer(const Open& request, std::string_view text) {
  ResponseWriter writer(model().tokenizer, request);
  std::string body;
  for (const TokenId token : spell(text)) {
    for (const Choice& choice : writer.choices()) {
      if (choice.finished()) continue;
      std::vector<Sample> scores;
      for (const TokenId scored : choice.prompt().subspan(1)) scores.push_back(sample_of(scored, writer.plan()));
      body += writer.add(choice.index(), sample_of(token, writer.plan()), scores).bytes;
    }
  }
  EXPECT_TRUE(writer.finished());
  return body;
}

Json first_choice(const std::string& body) { return parse_json(body, "the body").at("choices").at(0); }

std::vector<Json> chunks_of(const std::string& body) {
  EXPECT_TRUE(body.ends_with("\n\ndata: [DONE]\n\n"));
  std::vector<Json> chunks;
  for (const std::string_view line : split(body, '\n')) {
    if (!line.empty() && line != "data: [DONE]") chunks.push_back(parse_json(line.substr(line.find('{')), "a chunk"));
  }
  return chunks;
}

TEST(Response, AChatHasOpenAiShape) {
  Open request = open_chat("");
  request.choices[0].cached_tokens = 4;
  EXPECT_EQ(answer(request, "é\"$"),
            R"({"id":"chatcmpl-0000000000000007","object":"chat.completion","created":9,"model":"m","choices":[)"
            R"({"index":0,"message":{"role":"assistant","content":"é\""},"logprobs":null,"finish_reason":"stop"}],)"
            R"("usage":{"prompt_tokens":8,"completion_tokens":4,"total_tokens":12,)"
            R"("prompt_tokens_details":{"cached_tokens":4}}})");
}

TEST(Response, AStreamSendsWholeCharactersThenUsage) {
  const auto chunks =
      chunks_of(answer(open_chat(R"(, "stream": true, "stream_options": {"include_usage": true})"), "aé$"));
  ASSERT_EQ(chunks.size(), 4);
  EXPECT_EQ(to_text(chunks[0]["choices"][0]["delta"]), R"({"role":"assistant","content":"a"})");
  EXPECT_EQ(to_text(chunks[1]["choices"][0]["delta"]), R"({"content":"é"})");
  EXPECT_EQ(chunks[2]["choices"][0]["finish_reason"], "stop");
  EXPECT_TRUE(chunks[2].at("usage").is_null());
  EXPECT_EQ(chunks[3]["choices"].size(), 0);
  EXPECT_EQ(chunks[3]["usage"]["completion_tokens"], 4);
}

TEST(Response, NoEventHoldsWhatAClientCouldTakeForALineEnd) {
  const std::string body = answer(open_completion(R"(, "stream": true)"), "\u0085\u2028\u2029$");
  for (const char* escape : {R"("\u0085")", R"("\u2028")", R"("\u2029")"}) EXPECT_NE(body.find(escape), body.npos);
}

TEST(Response, TokenIdsGiveAChunkForEveryToken) {
  const auto chunks = chunks_of(answer(open_completion(R"(, "stream": true, "return_token_ids": true)"), "€$"));
  std::string ids;
  for (const Json& chunk : chunks) ids += to_text(chunk["choices"][0]["token_ids"]);
  EXPECT_EQ(ids, "[226][130][172][256]");
  EXPECT_EQ(to_text(chunks[0]["choices"][0]["prompt_token_ids"]), "[104,105]");
}

TEST(Response, EndsAtAStopStringTheLimitOrEos) {
  const std::vector<std::array<std::string, 4>> cases = {
      {R"("stop": ["aab", "c"])", "aaabc$", "a", "stop"},
      {R"("stop": "xyz")", "axy$", "axy", "stop"},
      {R"("stop": "xyz", "max_tokens": 3)", "axyz", "axy", "length"},
      {R"("stop": "xy", "max_tokens": 3)", "axy", "a", "stop"},
      {R"("max_tokens": 2)", "a€", "a\uFFFD", "length"},
      {R"("max_tokens": 2)", "a$", "a", "stop"},
      {R"("max_tokens": 3, "ignore_eos": true)", "a$b", "ab", "length"},
  };
  for (const auto& [members, said, text, reason] : cases) {
    const Json choice = first_choice(answer(open_completion("," + members), said));
    EXPECT_EQ(choice["text"], text) << members;
    EXPECT_EQ(choice["finish_reason"], reason) << members;
  }
}

TEST(Response, LogprobsHaveTheShapeOfTheirEndpoint) {
  const Open chat = open_chat(R"(, "max_tokens": 1, "logprobs": true, "top_logprobs": 1)");
  EXPECT_EQ(to_text(first_choice(answer(chat, "a"))["logprobs"]),
            R"({"content":[{"token":"a","logprob":-12.125,"bytes":[97],)"
            R"("top_logprobs":[{"token":"x","logprob":-0.5,"bytes":[120]}]}]})");
  EXPECT_EQ(to_text(first_choice(answer(open_completion(R"(, "max_tokens": 3, "logprobs": 1)"), "éx"))["logprobs"]),
            R"({"tokens":["bytes:\\xc3","bytes:\\xa9","x"],"token_logprobs":[-24.375,-21.125,-15],"top_logprobs":[)"
            R"({"x":-0.5,"bytes:\\xc3":-24.375},{"x":-0.5,"bytes:\\xa9":-21.125},{"x":-0.5}],"text_offset":[0,0,1]})");
}

TEST(Response, AnEchoComesBeforeTheAnswerWithItsScores) {
  const std::string echo = R"(, "prompt": "ab<|end|>", "echo": true, "logprobs": 0, "max_tokens": )";
  EXPECT_EQ(
      to_text(first_choice(answer(open_completion(echo + "1"), "x"))),
      R"({"index":0,"text":"ab<|end|>x","logprobs":{"tokens":["ab","<|end|>","x"],"token_logprobs":[null,-32,-15],)"
      R"("top_logprobs":[null,{"<|end|>":-32},{"x":-15}],"text_offset":[0,2,9]},"finish_reason":"length"})");
  const Json alone = parse_json(answer(open_completion(echo + R"(0, "prompt": [259, 256])"), "x"), "the body");
  EXPECT_EQ(alone["choices"][0]["text"], "ab<|end|>");
  EXPECT_EQ(alone["choices"][0]["logprobs"]["tokens"].size(), 2);
  EXPECT_EQ(alone["usage"]["completion_tokens"], 0);
}

TEST(Response, UsageCountsAPromptOnce) {
  const Json body = parse_json(answer(open_completion(R"(, "prompt": ["x", "yz"], "n": 3)"), "a$"), "the body");
  EXPECT_EQ(body["choices"][5]["index"], 5);
  EXPECT_EQ(body["usage"]["prompt_tokens"], 3);
  EXPECT_EQ(body["usage"]["completion_tokens"], 12);
}

// "thoughts~content|name arguments|...|finish reason" for a choice of a whole chat, or for all the chunks of one.
std::string summary(const std::vector<Json>& choices) {
  std::string thoughts;
  std::string content;
  std::string calls;
  for (const Json& choice : choices) {
    const Json& message = choice.at(choice.contains("delta") ? "delta" : "message");
    thoughts += message.value("reasoning_content", "");
    if (!message["content"].is_null()) content += message["content"].get<std::string>();
    for (const Json& call : message.value("tool_calls", Json::array())) {
      calls += "|" + call["function"].value("name", "") + call["function"].value("arguments", "");
    }
  }
  return (thoughts.empty() ? "" : thoughts + "~") + content + calls + "|" +
         choices.back()["finish_reason"].get<std::string>();
}

TEST(Response, FindsThoughtsAndToolCallsPlainAndStreamed) {
  const std::string call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call>";
  const std::string odd =
      R"({"n": [1.10, 1e999, 123456789012345678901234567890], "n": "\ud83d \"</tool_call>}", "name": )" +
      std::string(70, '[') + std::string(70, ']') + "}";
  const std::string bare = R"({"name": "f", "parameters": {"x": "};{"}})";
  const auto xml = [](const std::string& parameters) {
    return "<tool_call>\n<function=f>\n" + parameters + "</function>\n</tool_call>";
  };
  const auto parameter = [](const char* key, const char* value) {
    return formatted("<parameter={}>\n{}\n</parameter>\n", key, value);
  };
  struct Case {
    ToolFormat format;
    std::string members, said, expected;
  };
  const std::vector<Case> cases = {
      {ToolFormat::kTagged, "", "Well.\n" + call + "\n" + call + "\n$", R"(Well.|f{"x": 1}|f{"x": 1}|tool_calls)"},
      {ToolFormat::kTagged, R"(, "parallel_tool_calls": false)", call + call, R"(|f{"x": 1}|tool_calls)"},
      {ToolFormat::kTagged, "", R"(<tool_call>{"name": "f"}$)", "|f{}|tool_calls"},
      {ToolFormat::kTagged, "", "a <tool_call>{</tool_call> <tool $", "a <tool_call>{</tool_call> <tool |stop"},
      {ToolFormat::kTagged, R"(, "max_tokens": 14)", call, "<tool_call>\n{\"|length"},
      {ToolFormat::kBare, "", R"( {"name": "f", "parameters": {"x": "é"}}$)", R"(|f{"x": "é"}|tool_calls)"},
      {ToolFormat::kTagged, "", R"(<tool_call>{"arguments": )" + odd + R"(, "name": "f"}</tool_call>$)",
       "|f" + odd + "|tool_calls"},
      {ToolFormat::kTagged, "", "<tool_call>{\"name\": \"f\", \"arguments\": {\"x\": \"a\n\tb\"}}$",
       R"(|f{"x": "a\n\tb"}|tool_calls)"},
      {ToolFormat::kTagged, "", "\n<think>\nOr " + call + "?\n</think>\n\nNo.$", "Or " + call + "?~No.|stop"},
      {ToolFormat::kTagged, "", "<think>a\n\nb</think>" + call + "$", "a\n\nb~|f{\"x\": 1}|tool_calls"},
      {ToolFormat::kTagged, R"(, "chat_template_kwargs": {"thinks": true})", "\na</think> b</think>$",
       "a~ b</think>|stop"},
      {ToolFormat::kTagged, R"(, "chat_template_kwargs": {"opening": "<think>"})", "a</think>$", "a</think>|stop"},
      {ToolFormat::kTagged, R"(, "max_tokens": 12)", "<think>a</think>", "a</th~|length"},
      {ToolFormat::kTagged, "", " <thin <think>a</think>$", " <thin <think>a</think>|stop"},
      {ToolFormat::kXml, "",
       "So.\n" + xml("") + xml(parameter("s", "1") + parameter("n", "1.10") + parameter("o", "None")) + "$",
       R"(So.|f{}|f{"s": "1", "n": 1.10, "o": null}|tool_calls)"},
      {ToolFormat::kXml, "",
       xml(parameter("s", " \"</parameter></tool_call>\n") + parameter("b", "True") + parameter("w", "a b")) + "$",
       R"(|f{"s": " \"</parameter></tool_call>\n", "b": true, "w": "a b"}|tool_calls)"},
      {ToolFormat::kXml, "", xml("<parameter=s>a") + "$", xml("<parameter=s>a") + "|stop"},
      {ToolFormat::kBare, "", bare + "; " + bare + "$", R"(|f{"x": "};{"}|f{"x": "};{"}|tool_calls)"},
      {ToolFormat::kBare, R"(, "parallel_tool_calls": false)", bare + ";" + bare + "$", R"(|f{"x": "};{"}|tool_calls)"},
      {ToolFormat::kBare, "", bare + " is a call$", bare + " is a call|stop"},
      {ToolFormat::kBare, "", R"({"name": "Ada", "parameters": {}}$)", R"({"name": "Ada", "parameters": {}}|stop)"},
      {ToolFormat::kBare, "", R"({"name": "Ada"}$)", R"({"name": "Ada"}|stop)"},
      {ToolFormat::kBare, "", R"( Use {"name": "f", "parameters": {}}$)",
       R"( Use {"name": "f", "parameters": {}}|stop)"},
  };
  for (const auto& [format, members, said, expected] : cases) {
    EXPECT_EQ(summary({first_choice(answer(open_chat(kTools + members, format), said))}), expected);
    std::vector<Json> deltas;
    for (const Json& chunk : chunks_of(answer(open_chat(kTools + members + R"(, "stream": true)", format), said))) {
      deltas.push_back(chunk["choices"][0]);
    }
    EXPECT_EQ(summary(deltas), expected);
  }
}

Open random_request(std::mt19937& random) {
  if (random() % 5 == 0) {
    return open(parse(model(), kResponses,
                      formatted(R"({{"input": "hi", "max_output_tokens": 90, "stream": {},
        "tools": [{{"name": "f"}}], "chat_template_kwargs": {{"thinks": {}}}}})",
                                random() % 2 == 0, random() % 2 == 0)));
  }
  std::string members = formatted(R"(, "n": {}, "max_tokens": {})", 1 + random() % 3, 1 + random() % 90);
  for (const char* option : {R"("stream": true)", R"("stream_options": {"include_usage": true})",
                             R"("ignore_eos": true)", R"("return_token_ids": true)", R"("stop": ["ab€é", "STOP"])"}) {
    if (random() % 2 == 0) members += std::string(",") + option;
  }
  const bool logprobs = random() % 2 == 0;
  if (random() % 3 == 0) {
    return open_completion(members + (logprobs ? R"(, "logprobs": 2)" : "") +
                           (random() % 2 == 0 ? R"(, "echo": true)" : ""));
  }
  if (logprobs) members += R"(, "logprobs": true, "top_logprobs": 2)";
  return open_chat(members + kTools, random() % 2 == 0 ? ToolFormat::kTagged : ToolFormat::kBare);
}

// Full of what a cut must not harm: long characters, broken ones, stop strings and calls, whole and nearly so.
std::vector<TokenId> random_answer(std::mt19937& random) {
  const std::string call = R"({"name":"f","arguments":{}})";
  const std::vector<std::vector<TokenId>> pieces = {
      spell("€"),          spell("é"),    spell("😀"),
      spell("\xF0\x9F"),   spell("STO"),  spell("P"),
      spell(" \n"),        spell("$"),    spell(call),
      spell(call + "$"),   {kOpeningTag}, {kClosingTag},
      spell("<tool_ca"),   {kAb},         spell("<think>"),
      spell("\n</think>"), {kVocab - 1},  spell("<tool_call>" + call + "</tool_call>")};
  std::vector<TokenId> tokens;
  while (tokens.size() < 90) {
    const std::vector<TokenId>& piece = pieces[random() % pieces.size()];
    tokens.insert(tokens.end(), piece.begin(), piece.end());
  }
  return tokens;
}

TEST(Response, AReplayedJournalGoesOnWithTheSameBytes) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    Open journal = random_request(random);
    std::vector<std::vector<TokenId>> answers(journal.choices.size());
    for (auto& tokens : answers) tokens = random_answer(random);
    journal.choices[0].cached_tokens = 1;

    ResponseWriter undisturbed(model().tokenizer, journal);
    while (!undisturbed.finished()) {
      const Choice& choice = undisturbed.choices()[random() % answers.size()];
      if (choice.finished()) continue;
      const Sample sample = sample_of(answers[choice.index()][choice.answer_tokens()], undisturbed.plan());
      const auto expected = undisturbed.add(choice.index(), sample, {&sample, 1});
      ResponseWriter successor(model().tokenizer, journal);
      const auto written = successor.add(choice.index(), sample, {&sample, 1});
      ASSERT_EQ(written.bytes, expected.bytes) << "seed " << seed;
      ASSERT_EQ(successor.finished(), undisturbed.finished()) << "seed " << seed;
      journal.choices[choice.index()].tokens.push_back(sample.chosen.token);
      journal.choices[choice.index()].records += written.record;
    }
  }
}

}  // namespace
}  // namespace stoker::byte_model
