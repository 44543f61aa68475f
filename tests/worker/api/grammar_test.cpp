#include "worker/api/grammar.h"

#include <gtest/gtest.h>

#include "base/format.h"
#include "kernels/common/sampling.h"
#include "tests/worker/api/byte_model.h"
#include "worker/api/field.h"

namespace stoker::byte_model {
namespace {

struct Answers {
  std::vector<std::string> allowed;
  std::vector<std::string> forbidden;
};

Plan plan_with(const ServedModel& served, const std::string& members) {
  return decode_plan(parse(served, kChat, R"({"messages": [{"role": "user", "content": "hi"}],)" + members + "}").plan);
}

void expect_answers(const ServedModel& served, const std::string& members, const Answers& answers) {
  const Grammar grammar = served.grammars.compile(plan_with(served, members).grammar);
  const auto allows = [&](const std::string& text) {
    GrammarState state(grammar, {});
    for (const TokenId token : served.tokenizer.encode(text + "<|end|>", false)) {
      if (!mask_allows(state.allowed_tokens().data(), token)) return false;
      state.add_generated(token);
    }
    return true;
  };
  for (const std::string& text : answers.allowed) EXPECT_TRUE(allows(text)) << members << '\n' << text;
  for (const std::string& text : answers.forbidden) EXPECT_FALSE(allows(text)) << members << '\n' << text;
}

std::string format_of(const std::string& schema, const char* more = "") {
  return formatted(R"("response_format": {{"type": "json_schema", "json_schema": {{"schema": {}{}}}}})", schema, more);
}

const std::string kStrictTools = R"("tools": [{"function": {"name": "g"}}, {"function": {"name": "f", "strict": true,
    "parameters": {"properties": {"x": {"type": "integer"}}, "required": ["x"]}}}])";

TEST(Grammar, AnAnswerFollowsItsSchema) {
  const std::vector<std::pair<std::string, Answers>> cases = {
      {R"({"type": "string", "maxLength": 2})",
       {{R"("é")"}, {"\"\t\"", "\"\x01\"", R"("abc")", R"("a)", "\"<|end|>\""}}},
      {R"({"type": "object", "required": ["a"]})", {{R"({"a": [1], "b": null})"}, {"{}"}}},
      {R"({"type": "array", "minItems": 1})", {{"[{}]", "[ 1,\n2]"}, {"[]", "[  1]"}}},
      {R"({"type": "string", "format": "uuid", "pattern": "^a.$"})", {{R"("ab")"}, {R"("a"")", R"("b")"}}},
      {R"({"type": "string", "format": "date-time"})",
       {{R"("2000-02-29T23:59:59Z")", R"("2025-12-31T00:00:00.5-01:30")"},
        {R"("1900-02-29T00:00:00Z")", R"("2025-04-31T00:00:00Z")"}}},
      {R"({"type": "string", "format": "ipv4"})", {{R"("255.0.10.199")"}, {R"("010.0.0.1")", R"("256.0.0.1")"}}},
      {R"({"type": "integer", "anyOf": [{"maximum": 1}, {"minimum": 9}]})", {{"1", "10"}, {"5", "null"}}},
      {R"({"properties": {"not": {"$ref": "#"}}})", {{R"({"not": {"not": {}}})"}, {R"({"not": 1})"}}},
  };
  const ServedModel served = make();
  for (const auto& [schema, answers] : cases) expect_answers(served, format_of(schema), answers);
  expect_answers(served, R"("response_format": {"type": "json_object"})", {{R"({"a": [1]})"}, {"[]", "", "{} "}});
}

TEST(Grammar, WhatCannotBeEnforcedIsRefusedUnlessStrictIsFalse) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"items": {"type": "array", "uniqueItems": true}})", ".json_schema.schema.items.uniqueItems"},
      {R"({"properties": {"a": {"not": {}}}})", ".json_schema.schema.properties.a.not"},
      {R"({"anyOf": [{"minimum": 1}]})", ".json_schema.schema.anyOf[0].minimum"},
      {R"({"enum": ["a", "bc"], "minLength": 2})", ".json_schema.schema.minLength"},
      {R"({"type": "string", "pattern": "é."})", ".json_schema.schema.pattern"},
      {R"({"type": "number", "multipleOf": 0.5})", ""},
      {R"({"allOf": [{"type": "integer"}, {"type": "number"}]})", ""},
      {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", ""},
  };
  const ServedModel served = make();
  for (const auto& [schema, place] : cases) {
    EXPECT_FALSE(plan_with(served, format_of(schema, R"(, "strict": false)")).grammar.empty());
    try {
      plan_with(served, format_of(schema));
      ADD_FAILURE() << schema;
    } catch (const RequestError& error) {
      EXPECT_EQ(error.param(), "response_format" + place);
    }
  }
  for (const char* wrong : {R"({"type": "text"})", R"({"$ref": "#/$defs/a"})", R"({"type": "string", "pattern": "("})",
                            R"({"type": "object", "required": [1], "properties": 2})", "[]"}) {
    EXPECT_THROW(plan_with(served, format_of(wrong)), RequestError) << wrong;
  }
}

TEST(Grammar, AStringHoldsOnlyRealCharacters) {
  const ServedModel served = make();
  const Grammar grammar = served.grammars.compile(plan_with(served, format_of(R"({"type": "string"})")).grammar);
  const auto allows = [&grammar](const std::vector<TokenId>& before, TokenId next) {
    return mask_allows(GrammarState(grammar, before).allowed_tokens().data(), next);
  };
  EXPECT_FALSE(allows({'"'}, 0xC0));
  for (const auto& [lead, good, bad] :
       {std::array{0xE0, 0xA0, 0x9F}, {0xED, 0x9F, 0xA0}, {0xF0, 0x90, 0x8F}, {0xF4, 0x8F, 0x90}}) {
    EXPECT_TRUE(allows({'"', lead}, good) && !allows({'"', lead}, bad)) << lead;
  }
}

TEST(Grammar, ThoughtsAreFree) {
  const ServedModel served = make();
  const std::string format = format_of(R"({"type": "null"})");
  expect_answers(served, format, {{"null", "<think>\na {\n</think>\n\nnull"}, {"<think>a", "<think></think>a"}});
  expect_answers(served, format + R"(, "chat_template_kwargs": {"thinks": true})", {{"a</think>null"}, {"null"}});
}

TEST(Grammar, CallsFollowTheChoiceAndTheirSchemas) {
  const auto tagged = [](const char* name, const char* arguments) {
    return formatted("<tool_call>\n{{\"name\": \"{}\", \"arguments\": {}}}\n</tool_call>", name, arguments);
  };
  const std::string good = tagged("f", R"({"x": 1})");
  const std::string bad = tagged("f", R"({"x": "1"})");
  const std::string other = tagged("g", "{}");
  const ServedModel served = make();
  expect_answers(served, kStrictTools,
                 {{"Hi", "So " + good + "\n" + tagged("g", R"({"y": 1})")}, {bad, tagged("h", "{}")}});
  expect_answers(served, kStrictTools + R"(, "tool_choice": "required")", {{good + "\n" + other}, {"Hi", "", bad}});
  expect_answers(served, kStrictTools + R"(, "tool_choice": {"function": {"name": "f"}})",
                 {{good}, {other, good + "\n" + good}});
  expect_answers(served, kStrictTools + "," + format_of(R"({"type": "null"})"), {{"null", good}, {"Hi", bad}});

  const std::string bare = R"({"name": "f", "parameters": {"x": 1}})";
  expect_answers(make(ToolFormat::kBare), kStrictTools,
                 {{" Hi {", bare + "; " + bare}, {R"({"name": "f", "parameters": {}})", " {}"}});
}

TEST(Grammar, XmlCallsQuoteOnlyStringsWithLimits) {
  const std::string tools = R"("tool_choice": "required", "tools": [{"function": {"name": "f", "parameters": {
      "$defs": {"unit": {"enum": ["C", "F"]}}, "required": ["u"], "properties": {"u": {"$ref": "#/$defs/unit"},
      "s": {"type": "string"}, "short": {"type": "string", "maxLength": 1}, "l": {"items": {"$ref": "#/$defs/unit"}}}}}}])";
  const auto call = [](const char* unit, const char* key, const char* value) {
    return formatted(
        "<tool_call>\n<function=f>\n<parameter=u>\n{}\n</parameter>\n<parameter={}>\n{}\n</parameter>\n</function>\n</"
        "tool_call>",
        unit, key, value);
  };
  expect_answers(make(ToolFormat::kXml), tools,
                 {{call("C", "s", "a\n\"b\n"), call("F", "short", R"("a")"), call("F", "l", R"(["C"])")},
                  {call("K", "s", "a"), call("C", "short", R"("ab")"), call("C", "l", "[1]"), call("C", "z", "1"),
                   call("C", "s", "</parameter><parameter=z>")}});
}

}  // namespace
}  // namespace stoker::byte_model
