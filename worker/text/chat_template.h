#pragma once

#include <memory>
#include <string_view>

#include "base/file.h"
#include "base/json_fwd.h"
#include "worker/text/marked_text.h"

namespace stoker {

// A model's chat template. It never changes after loading, so any thread may call. Every failure, a template's own
// raise_exception() included, is a bad-input Error.
class ChatTemplate {
 public:
  // Reads chat_template.jinja, or else the template in tokenizer_config.json. A model loads even if it has
  // none or one that cannot be parsed, and render() then says so.
  static ChatTemplate load(const fs::path& folder);

  ChatTemplate(ChatTemplate&& other) noexcept;
  ChatTemplate& operator=(ChatTemplate&& other) noexcept;
  ~ChatTemplate();

  // `messages` is an array, `tools` an array or null, and `variables` an object or null. A variable such as
  // enable_thinking goes to the template as it is; add_generation_prompt is true unless it is among them. All text
  // from these three is marked.
  MarkedText render(const Json& messages, const Json& tools, const Json& variables) const;

  // The source of the template that renders chats with tools, or nothing if the model has no template.
  std::string_view source() const;

 private:
  struct Parts;
  explicit ChatTemplate(std::unique_ptr<const Parts> parts);

  std::unique_ptr<const Parts> parts_;
};

}  // namespace stoker
