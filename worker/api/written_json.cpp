#include "worker/api/written_json.h"

#include <cctype>

#include "base/json.h"
#include "base/text.h"
#include "worker/api/json_text.h"
#include "worker/text/utf8.h"

namespace stoker {
namespace {

// JSON allows numbers beyond a double's range and escapes of lone surrogates, which the library refuses. So it is
// shown a copy in which each run of digits has at most two, and no escape names a surrogate.
bool has_json_syntax(std::string_view text) {
  std::string tame;
  JsonPlace place;
  size_t digits = 0;
  for (const char byte : text) {
    place.step(byte);
    digits = !place.in_string() && std::isdigit(static_cast<unsigned char>(byte)) != 0 ? digits + 1 : 0;
    if (digits <= 2) tame += (byte == 'd' || byte == 'D') && tame.ends_with("\\u") ? '0' : byte;
  }
  return tame.find('\0') == std::string::npos && !tame.starts_with(kByteOrderMark) && Json::accept(tame);
}

}  // namespace

void JsonPlace::step(char byte) {
  if (after_backslash_) {
    after_backslash_ = false;
  } else if (byte == '"') {
    in_string_ = !in_string_;
  } else if (in_string_) {
    after_backslash_ = byte == '\\';
  } else if (byte == '{' || byte == '[') {
    ++depth_;
  } else if (byte == '}' || byte == ']') {
    --depth_;
  }
}

std::optional<std::string> checked_json(std::string_view text) {
  std::string json;
  JsonPlace place;
  for (const char& byte : trim(text)) {
    if (place.in_string() && !place.after_backslash() && static_cast<unsigned char>(byte) < ' ') {
      const std::string quoted = json_string({&byte, 1});
      json.append(quoted, 1, quoted.size() - 2);
    } else {
      json += byte;
    }
    place.step(byte);
  }
  return has_json_syntax(json) ? std::optional(json) : std::nullopt;
}

std::string_view member_of(std::string_view json, std::string_view plain_key) {
  if (!json.starts_with('{')) return {};
  const std::string wanted = json_string(plain_key);
  JsonPlace place;
  std::string_view key;
  size_t begin = 1;
  for (size_t at = 0; at < json.size(); ++at) {
    const bool between_parts = place.depth() == 1 && !place.in_string();
    place.step(json[at]);
    if (!between_parts || (json[at] != ':' && json[at] != ',' && json[at] != '}')) continue;
    const std::string_view part = trim(json.substr(begin, at - begin));
    if (key == wanted) return part;
    key = json[at] == ':' ? part : "";
    begin = at + 1;
  }
  return {};
}

}  // namespace stoker
