#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

// Just enough of CRIU's files to change a few fields. They are protocol buffers; fields that are not asked for pass
// through unchanged, so a newer CRIU's additions survive. Malformed input is an Error.

namespace stoker {

class Message {
 public:
  Message() = default;
  explicit Message(std::string_view encoded);

  // A field that is absent reads as zero or as empty.
  bool has(int field) const { return find(field) != nullptr; }
  uint64_t number(int field) const;
  std::string_view bytes(int field) const;
  Message message(int field) const { return Message(bytes(field)); }
  std::vector<uint64_t> numbers(int field) const;
  std::vector<Message> messages(int field) const;

  void set_number(int field, uint64_t value);
  void set_bytes(int field, std::string_view value);
  void add_bytes(int field, std::string_view value);  // to a repeated field
  void erase(int field);

  std::string encode() const;

 private:
  enum class Encoding : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

  struct Field {
    int id = 0;
    Encoding encoding = Encoding::kVarint;
    uint64_t number = 0;
    std::string bytes;  // of every encoding but kVarint
  };

  const Field* find(int field) const;

  std::vector<Field> fields_;
};

// Two magic numbers, and then messages that each follow their length.
struct CriuImage {
  static CriuImage read(const fs::path& path);
  void write(const fs::path& path) const;

  std::string magic;
  std::vector<Message> entries;
};

}  // namespace stoker
