#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <utility>

// Responses are put together as text. A document tree would cost several times the time for each token, and hundreds
// of bytes for each log-probability of a long answer.

namespace stoker {

// Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

class JsonObject {
 public:
  JsonObject() = default;
  explicit JsonObject(std::string members) : members_(std::move(members)) {}

  // `key` needs no escaping, and `json` is JSON text.
  JsonObject& add(std::string_view key, std::string_view json) {
    members_.append(members_.empty() ? "\"" : ",\"").append(key).append("\":").append(json);
    return *this;
  }
  JsonObject& add(std::string_view key, std::integral auto number) { return add(key, std::to_string(number)); }

  const std::string& members() const { return members_; }
  std::string text() const { return '{' + members_ + '}'; }

 private:
  std::string members_;
};

// The JSON text that `write` gives for each item, with commas between.
std::string json_items(const auto& items, const auto& write) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : ",").append(write(item));
  return text;
}

std::string json_array(const auto& items, const auto& write) { return '[' + json_items(items, write) + ']'; }

}  // namespace stoker
