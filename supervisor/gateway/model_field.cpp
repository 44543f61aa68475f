#include "supervisor/gateway/model_field.h"

#include <rapidjson/error/en.h>
#include <rapidjson/reader.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/text.h"
#include "supervisor/http/message.h"

namespace stoker {
namespace {

constexpr size_t kNone = std::string_view::npos;

// RapidJSON's stream for parsing in place, except that a string is decoded into a small buffer, and cut at its end.
class ShortStrings {
 public:
  using Ch = char;

  explicit ShortStrings(std::string_view text) : text_(text) {}

  char Peek() const { return at_ < text_.size() ? text_[at_] : '\0'; }
  char Take() { return at_ < text_.size() ? text_[at_++] : '\0'; }
  size_t Tell() const { return at_; }

  char* PutBegin() {
    decoded_bytes_ = 0;
    return decoded_.data();
  }
  void Put(char byte) {
    if (decoded_bytes_ < decoded_.size()) decoded_[decoded_bytes_++] = byte;
  }
  size_t PutEnd(char* /*begin*/) const { return decoded_bytes_; }

 private:
  std::string_view text_;
  size_t at_ = 0;
  std::array<char, kLongestModelName + 1> decoded_;  // with the parser's final NUL
  size_t decoded_bytes_ = 0;
};

// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): that is how RapidJSON finds a handler's methods
struct ModelFinder : rapidjson::BaseReaderHandler<rapidjson::UTF8<>, ModelFinder> {
  // As in other parsers, the last of several members of one name counts.
  bool Default() {
    if (depth == 0) fault = "the request's body must be a JSON object";
    if (std::exchange(at_model, false)) wrong_type = true;
    return fault.empty();
  }
  bool Null() {
    at_model = false;
    return Default();
  }
  bool RawNumber(const char* /*text*/, rapidjson::SizeType /*size*/, bool /*copy*/) { return Default(); }
  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    if (std::exchange(at_model, false)) model.emplace(text, size);
    return Default();
  }
  bool Key(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    at_model = depth == 1 && std::string_view(text, size) == "model";
    if (at_model) {
      model.reset();
      wrong_type = false;
    }
    return true;
  }
  bool StartObject() { return (depth == 0 || Default()) && descend(); }
  bool StartArray() { return Default() && descend(); }
  bool EndObject(rapidjson::SizeType /*members*/) { return --depth >= 0; }
  bool EndArray(rapidjson::SizeType /*items*/) { return --depth >= 0; }

  bool descend() {
    if (++depth > max_depth) fault = formatted("the request's body nests deeper than {} levels", max_depth);
    return fault.empty();
  }

  int max_depth = 0;
  int depth = 0;
  bool at_model = false;
  bool wrong_type = false;
  std::optional<std::string> model;
  std::string fault;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

// Unlike std::string_view::find, it is linear whatever the text.
size_t find_bytes(std::string_view text, std::string_view part, size_t from) {
  const void* found = ::memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found == nullptr ? kNone : static_cast<const char*>(found) - text.data();
}

// A parameter of a header's value, like `type; name="x"`.
std::optional<std::string_view> header_parameter(std::string_view value, std::string_view name) {
  for (size_t at = value.find(';'); at != kNone; at = value.find(';')) {
    value.remove_prefix(at + 1);
    const size_t equals = value.find_first_of("=;");
    if (equals == kNone || value[equals] == ';') continue;
    const bool wanted = to_lower(trim(value.substr(0, equals))) == name;
    value = trim(value.substr(equals + 1));
    const bool quoted = value.starts_with('"');
    const std::string_view text = quoted ? value.substr(1, value.find('"', 1) - 1) : value.substr(0, value.find(';'));
    if (wanted) return quoted ? text : trim(text);
    value.remove_prefix(text.size() + (quoted ? 1 : 0));
  }
  return std::nullopt;
}

bool names_the_model_field(std::string_view part_head) {
  constexpr std::string_view kDisposition = "content-disposition:";
  constexpr size_t kLongestHead = 4096;
  return std::ranges::any_of(split(part_head.substr(0, kLongestHead), '\n'), [=](std::string_view line) {
    return to_lower(line.substr(0, kDisposition.size())) == kDisposition && header_parameter(line, "name") == "model" &&
           !header_parameter(line, "filename");
  });
}

}  // namespace

std::optional<std::string> model_in_json(std::string_view body, int max_depth) {
  if (body.starts_with("\xef\xbb\xbf")) body.remove_prefix(3);
  ShortStrings stream(body);
  ModelFinder finder{.max_depth = max_depth};
  // No number is converted, which saves time and keeps clear of RapidJSON 1.1's overflow of huge exponents.
  constexpr unsigned kFlags = rapidjson::kParseInsituFlag | rapidjson::kParseNumbersAsStringsFlag;
  rapidjson::ParseResult result = rapidjson::Reader().Parse<kFlags>(stream, finder);
  // The parser takes a NUL for the end of the text.
  if (!result.IsError() && stream.Tell() < body.size()) {
    result.Set(rapidjson::kParseErrorDocumentRootNotSingular, stream.Tell());
  }
  if (result.IsError() && finder.fault.empty()) {
    finder.fault = formatted("the request's body is not valid JSON, at byte {}: {}", result.Offset() + 1,
                             rapidjson::GetParseError_En(result.Code()));
  }
  if (finder.wrong_type && finder.fault.empty()) finder.fault = "`model` must be a string";
  if (!finder.fault.empty()) throw HttpError(400, finder.fault, "invalid_request");
  return finder.model;
}

std::optional<std::string> model_in_form(std::string_view body, std::string_view content_type) {
  const std::string_view boundary = header_parameter(content_type, "boundary").value_or("");
  if (boundary.empty()) throw HttpError(400, "the form's Content-Type has no boundary", "invalid_request");
  const std::string delimiter = formatted("\r\n--{}", boundary);
  const bool opens_at_once = body.starts_with(std::string_view(delimiter).substr(2));
  for (size_t start = opens_at_once ? 0 : find_bytes(body, delimiter, 0); start != kNone;) {
    const size_t end = find_bytes(body, delimiter, start + 2);
    if (end == kNone) break;
    const std::string_view part = body.substr(start, end - start);
    const size_t head_end = find_bytes(part, "\r\n\r\n", 0);
    if (head_end != kNone && names_the_model_field(part.substr(0, head_end))) {
      return std::string(part.substr(head_end + 4, kLongestModelName));
    }
    start = end;
  }
  return std::nullopt;
}

std::optional<std::string> model_in_query(std::string_view target) {
  constexpr std::string_view kName = "model=";
  const size_t mark = target.find('?');
  if (mark == kNone) return std::nullopt;
  for (const std::string_view parameter : split(target.substr(mark + 1), '&')) {
    if (!parameter.starts_with(kName)) continue;
    std::string value(parameter.substr(kName.size(), kLongestModelName));
    std::ranges::replace(value, '+', ' ');
    return percent_decoded(value);
  }
  return std::nullopt;
}

}  // namespace stoker
