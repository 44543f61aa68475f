#include "tests/worker/api/byte_model.h"

#include <cstdlib>
#include <fstream>

#include "base/error.h"
#include "worker/api/json_text.h"
#include "worker/text/utf8.h"

namespace stoker::byte_model {
namespace {

// A byte-level vocabulary spells the printable bytes as themselves, and numbers the others from U+0100.
std::string byte_vocabulary() {
  std::string members;
  char32_t next_stand_in = 0x100;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xA0 && byte != 0xAD);
    members += formatted("{}:{},", json_string(to_utf8(printable ? byte : next_stand_in++)), uint32_t{byte});
  }
  return members;
}

std::string tokenizer_json() {
  return R"({"added_tokens": [{"id": 256, "content": "<|end|>", "special": true},
                              {"id": 257, "content": "<tool_call>", "special": false},
                              {"id": 258, "content": "</tool_call>", "special": false}],
             "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
             "decoder": {"type": "ByteLevel"},
             "model": {"type": "BPE", "merges": ["a b"], "vocab": {)" +
         byte_vocabulary() + R"("<|end|>": 256, "<tool_call>": 257, "</tool_call>": 258, "ab": 259}}})";
}

std::string template_source(ToolFormat tools) {
  std::string calls;
  if (tools != ToolFormat::kNone) {
    calls = "{% for call in message.tool_calls or [] %}";
    calls += tools == ToolFormat::kBare ? R"("parameters": )" : "<tool_call>";
    if (tools == ToolFormat::kXml) calls += "{# <function= <parameter= #}";
    calls += "{{ call.function.arguments | tojson }}{% endfor %}";
  }
  return "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
         "{# </think> #}{% if enable_thinking is false %}(no thoughts){% endif %}"
         "{% if complaint is defined %}{{ raise_exception(complaint) }}{% endif %}"
         "{% for message in messages %}{{ message.role }}:{{ message.reasoning_content }}{{ message.content }}" +
         calls + "<|end|>{% endfor %}{{ '<think>' if thinks }}{{ opening or '' }}";
}

}  // namespace

ServedModel make(ToolFormat tools, GenerationDefaults generation) {
  return with_template(template_source(tools), std::move(generation));
}

ServedModel with_template(const std::string& source, GenerationDefaults generation) {
  std::string folder = fs::temp_directory_path() / "stoker-byte-model-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) fail_errno("cannot create {}", folder);
  std::ofstream(folder + "/tokenizer.json") << tokenizer_json();
  std::ofstream(folder + "/chat_template.jinja") << source;
  generation.eos_tokens = {kEos};
  ServedModel model({.folder = folder, .architecture = {.vocab = kVocab}, .generation = std::move(generation)});
  fs::remove_all(folder);
  return model;
}

Parsed parse(const ServedModel& model, const char* path, std::string_view body, const RequestLimits& limits) {
  return parse_request(model, limits,
                       {.path = path, .body = std::string(body), .model = "m", .nonce = 7, .created = 9});
}

Open open(const Parsed& parsed) {
  Open open{.request = parsed.request, .plan = parsed.plan};
  for (const ParsedChoice& choice : parsed.choices) {
    open.choices.push_back({.tokens = choice.prompt, .prompt_tokens = static_cast<int32_t>(choice.prompt.size())});
  }
  return open;
}

}  // namespace stoker::byte_model
