#include "supervisor/gateway/model_field.h"

#include <gtest/gtest.h>

#include <random>

#include "base/error.h"
#include "base/json.h"

namespace stoker {
namespace {

constexpr int kDepth = 4;

std::string by_scanning(std::string_view body) {
  try {
    return model_in_json(body, kDepth).value_or("(none)");
  } catch (const Error&) {
    return "(refused)";
  }
}

std::string by_parsing(std::string_view body) {
  try {
    const Json request = parse_json(body, "it", kDepth);
    if (!request.is_object()) return "(refused)";
    const Json model = request.value("model", Json());
    if (model.is_null()) return "(none)";
    return model.is_string() ? model.get<std::string>() : "(refused)";
  } catch (const Error&) {
    return "(refused)";
  }
}

TEST(ModelField, ScanningAgreesWithTheEnginesParser) {
  const std::vector<std::string> parts{"\"model\"",
                                       "\"model\":",
                                       "\"m\\u006fdel\":",
                                       "\"a\"",
                                       "\"b\\n\"",
                                       "null",
                                       "-1.5",
                                       "true",
                                       "{",
                                       "}",
                                       "[",
                                       "]",
                                       ",",
                                       ":",
                                       " ",
                                       std::string(1, '\0'),
                                       "\"model\":\"c\",",
                                       "\"model\":null,",
                                       "\"x\":[[[[]]]],",
                                       "\"x\":[[[]]],"};
  const std::vector<std::string> whole{
      "{", "\"x\":{", "\"model\":", "\"inner\"", "},", "\"model\":", "\"outer\"", ",", "\"y\":", "1", "}"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::set<std::string> verdicts;
  for (int i = 0; i < 10'000; ++i) {
    std::string body = i % 16 == 0 ? "\xef\xbb\xbf" : "";
    for (const std::string& part : whole) {
      if (random() % 12 != 0) body += part;
      if (random() % 8 == 0) body += parts[random() % parts.size()];
    }
    ASSERT_EQ(by_scanning(body), by_parsing(body)) << body;
    verdicts.insert(by_scanning(body));
  }
  for (const char* verdict : {"outer", "c", "(none)", "(refused)"}) EXPECT_TRUE(verdicts.contains(verdict)) << verdict;
}

TEST(ModelField, HugeStringsAndNumbersDoNoHarm) {
  const std::string huge(1'000'000, 'x');
  EXPECT_EQ(by_scanning("{\"model" + huge + "\":\"" + huge + "\",\"model\":\"a\"}"), "a");
  EXPECT_EQ(by_scanning("{\"model\":\"" + huge + "\"}").size(), kLongestModelName);
  EXPECT_EQ(by_scanning(R"({"n":0.00000000000000000001e-2147483639,"model":"a"})"), "a");
  EXPECT_EQ(by_scanning("{\"x\":" + std::string(1'000'000, '[')), "(refused)");
}

TEST(ModelField, AFormNamesItInAWholeFieldThatIsNoFile) {
  const auto part = [](std::string_view parameters, std::string_view value) {
    return formatted("--a b\r\nContent-Type: text/plain\r\ncontent-disposition: form-data; {}\r\n\r\n{}\r\n",
                     parameters, value);
  };
  constexpr std::string_view kType = "multipart/form-data; charset=utf-8; Boundary=\"a b\"";
  const std::string decoys = part(R"(name="file"; filename="x; name=model")", "name=\"model\"\r\n\r\nno") +
                             part(R"(name="model"; filename="m.bin")", "no") + part(R"(name="models")", "no");
  const std::string form = decoys + part("name=model", "org/whisper") + "--a b";
  EXPECT_EQ(model_in_form(form + "--\r\n", kType), "org/whisper");
  EXPECT_EQ(model_in_form("preamble\r\n" + part(R"(name="model")", "first") + form, kType), "first");
  for (size_t size = 0; size < form.size(); ++size) EXPECT_EQ(model_in_form(form.substr(0, size), kType), std::nullopt);
  EXPECT_THROW(model_in_form(form, "multipart/form-data"), Error);
}

TEST(ModelField, AQueryIsDecoded) {
  EXPECT_EQ(model_in_query("/props?supermodel=x&model=org%2Fa+b&model=y"), "org/a b");
  EXPECT_EQ(model_in_query("/model=x?a=model=y"), std::nullopt);
}

}  // namespace
}  // namespace stoker
