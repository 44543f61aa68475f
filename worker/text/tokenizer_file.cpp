#include "worker/text/tokenizer_file.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/reader.h>

#include <charconv>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "worker/text/utf8.h"

namespace stoker {
namespace {

// Takes RapidJSON's events. `depth_` counts the objects and lists that are open, so the tables' entries are at 3.
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): that is how RapidJSON finds a handler's methods
class TokenizerFileReader : public rapidjson::BaseReaderHandler<rapidjson::UTF8<>, TokenizerFileReader> {
 public:
  TokenizerFileReader(std::string_view json, TokenizerFile& file)
      : json_(json), stream_(json.data(), json.size()), file_(file) {}

  void read() {
    const rapidjson::ParseResult result =
        rapidjson::Reader().Parse<rapidjson::kParseNumbersAsStringsFlag>(stream_, *this);
    if (result.IsError()) refuse(rapidjson::GetParseError_En(result.Code()));
    if (stream_.Tell() < json_.size()) refuse("expected the end of the file");
  }

  bool Key(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    if (part_ == Part::kVocabulary) spelling_.assign(text, size);
    if (part_ != Part::kOutline) return true;
    place_ = (depth_ == 1 ? "" : "model.") + std::string(text, size);
    if (depth_ == 1 ? place_ == "model" : place_ == "model.vocab" || place_ == "model.merges") return true;
    part_ = Part::kSetting;
    setting_depth_ = depth_;
    key_end_ = stream_.Tell();
    return true;
  }

  bool RawNumber(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    uint32_t id = 0;
    const auto [end, error] = std::from_chars(text, text + size, id);
    if (part_ != Part::kVocabulary || error != std::errc() || end != text + size) return Default();
    if (!is_utf8(spelling_)) fail_input("token {} is not UTF-8", id);
    if (!file_.spellings[static_cast<TokenId>(id)].empty()) fail_input("two tokens have the id {}", id);
    file_.spellings.set(id, spelling_);
    return true;
  }

  // A merge is ["left", "right"] or, in older files, "left right".
  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    if (part_ != Part::kMerges) return Default();
    const std::string_view merge(text, size);
    const size_t space = merge.find(' ');
    if (depth_ == 4) {
      if (++halves_ == 1) spelling_ = merge;
      if (halves_ == 2) add_merge(spelling_, merge);
    } else if (space == std::string_view::npos) {
      fail_input("the merge \"{}\" is not two tokens", one_line(merge));
    } else {
      add_merge(merge.substr(0, space), merge.substr(space + 1));
    }
    return true;
  }

  bool StartObject() {
    if (part_ != Part::kSetting && (part_ != Part::kOutline || place_ == "model.merges")) refuse_value();
    if (part_ == Part::kOutline && depth_ == 2) part_ = Part::kVocabulary;
    return descend();
  }

  bool StartArray() {
    if (part_ == Part::kOutline && depth_ == 2 && place_ == "model.merges") {
      part_ = Part::kMerges;
    } else if (part_ != Part::kSetting && (part_ != Part::kMerges || depth_ != 3)) {
      refuse_value();
    }
    halves_ = 0;
    return descend();
  }

  bool EndObject(rapidjson::SizeType /*members*/) { return ascend(); }
  bool EndArray(rapidjson::SizeType /*items*/) {
    if (part_ == Part::kMerges && depth_ == 4 && halves_ != 2) refuse_value();
    return ascend();
  }

  // The end of any other value.
  bool Default() {
    if (part_ != Part::kSetting) refuse_value();
    if (depth_ != setting_depth_) return true;
    const size_t begin = json_.find(':', key_end_) + 1;
    const JsonNode& setting = file_.settings[place_] =
        JsonNode::parse_member(json_.substr(begin, stream_.Tell() - begin), place_);
    // At once, because the vocabulary of another model has another shape.
    if (place_ == "model.type" && setting.text() != "BPE") setting.unsupported();
    part_ = Part::kOutline;
    return true;
  }

 private:
  enum class Part : uint8_t { kOutline, kSetting, kVocabulary, kMerges };

  bool descend() {
    constexpr int kDeepest = 128;
    if (++depth_ > kDeepest) refuse("it nests too deeply");
    return true;
  }

  bool ascend() {
    --depth_;
    if (part_ == Part::kSetting) return Default();
    if (depth_ == 2) part_ = Part::kOutline;
    return true;
  }

  void add_merge(std::string_view left, std::string_view right) {
    file_.merges.spellings.append(left).append(right);
    file_.merges.lengths.push_back({static_cast<uint32_t>(left.size()), static_cast<uint32_t>(right.size())});
  }

  [[noreturn]] void refuse_value() const {
    if (part_ == Part::kVocabulary) refuse("expected a token id");
    refuse(place_ == "model.merges" ? "expected a list of pairs of tokens" : "expected an object");
  }

  [[noreturn]] void refuse(std::string_view reason) const {
    fail_input("at byte {}{}: {}", stream_.Tell(), stream_.Tell() == json_.size() ? ", where the file ends" : "",
               reason);
  }

  std::string_view json_;
  rapidjson::MemoryStream stream_;
  TokenizerFile& file_;
  Part part_ = Part::kOutline;
  int depth_ = 0;
  std::string place_;
  int setting_depth_ = 0;
  size_t key_end_ = 0;
  std::string spelling_;  // of the token whose id comes next, or the left half of a merge
  int halves_ = 0;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

}  // namespace

TokenizerFile TokenizerFile::parse(std::string_view json) {
  TokenizerFile file;
  TokenizerFileReader(json.substr(json.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0), file).read();
  return file;
}

JsonNode TokenizerFile::operator[](const std::string& place) const {
  const auto found = settings.find(place);
  return found == settings.end() ? JsonNode::parse_member("null", place) : found->second;
}

}  // namespace stoker
