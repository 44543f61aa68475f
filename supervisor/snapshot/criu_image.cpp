#include "supervisor/snapshot/criu_image.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace stoker {
namespace {

constexpr size_t kMagicBytes = 8;
constexpr int kEncodingBits = 3;

std::string_view take(std::string_view& rest, uint64_t bytes) {
  if (bytes > rest.size()) fail("one of CRIU's files ends early");
  const std::string_view taken = rest.substr(0, bytes);
  rest.remove_prefix(bytes);
  return taken;
}

uint64_t take_varint(std::string_view& rest) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(take(rest, 1).front());
    value |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
  fail("one of CRIU's files has an endless number");
}

void put_varint(std::string& out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

}  // namespace

Message::Message(std::string_view encoded) {
  while (!encoded.empty()) {
    const uint64_t tag = take_varint(encoded);
    Field field{static_cast<int>(tag >> kEncodingBits), static_cast<Encoding>(tag % (1U << kEncodingBits))};
    switch (field.encoding) {
      case Encoding::kVarint:
        field.number = take_varint(encoded);
        break;
      case Encoding::kBytes:
        field.bytes = take(encoded, take_varint(encoded));
        break;
      case Encoding::kFixed64:
      case Encoding::kFixed32:
        field.bytes = take(encoded, field.encoding == Encoding::kFixed64 ? sizeof(uint64_t) : sizeof(uint32_t));
        break;
      default:
        fail("one of CRIU's files has a field of an unknown kind");
    }
    fields_.push_back(std::move(field));
  }
}

const Message::Field* Message::find(int field) const {
  const auto found = std::ranges::find(fields_, field, &Field::id);
  return found == fields_.end() ? nullptr : &*found;
}

uint64_t Message::number(int field) const { return has(field) ? find(field)->number : 0; }
std::string_view Message::bytes(int field) const { return has(field) ? find(field)->bytes : std::string_view(); }

std::vector<uint64_t> Message::numbers(int field) const {
  std::vector<uint64_t> all;
  for (const Field& candidate : fields_) {
    if (candidate.id == field) all.push_back(candidate.number);
  }
  return all;
}

std::vector<Message> Message::messages(int field) const {
  std::vector<Message> all;
  for (const Field& candidate : fields_) {
    if (candidate.id == field) all.emplace_back(candidate.bytes);
  }
  return all;
}

void Message::set_number(int field, uint64_t value) {
  erase(field);
  fields_.push_back({field, Encoding::kVarint, value});
}

void Message::set_bytes(int field, std::string_view value) {
  Field replacement{field, Encoding::kBytes, 0, std::string(value)};
  erase(field);
  fields_.push_back(std::move(replacement));
}

void Message::add_bytes(int field, std::string_view value) {
  fields_.push_back({field, Encoding::kBytes, 0, std::string(value)});
}

void Message::erase(int field) {
  std::erase_if(fields_, [field](const Field& candidate) { return candidate.id == field; });
}

std::string Message::encode() const {
  std::string out;
  for (const Field& field : fields_) {
    put_varint(out, static_cast<uint64_t>(field.id) << kEncodingBits | static_cast<uint64_t>(field.encoding));
    if (field.encoding == Encoding::kVarint) put_varint(out, field.number);
    if (field.encoding == Encoding::kBytes) put_varint(out, field.bytes.size());
    out += field.bytes;
  }
  return out;
}

CriuImage CriuImage::read(const fs::path& path) {
  const std::string contents = read_file(path);
  std::string_view rest = contents;
  CriuImage image{std::string(take(rest, kMagicBytes))};
  while (!rest.empty()) {
    uint32_t length = 0;
    std::memcpy(&length, take(rest, sizeof length).data(), sizeof length);
    image.entries.emplace_back(take(rest, length));
  }
  return image;
}

void CriuImage::write(const fs::path& path) const {
  std::string contents = magic;
  for (const Message& entry : entries) {
    const std::string encoded = entry.encode();
    const auto length = static_cast<uint32_t>(encoded.size());
    contents.append(reinterpret_cast<const char*>(&length), sizeof length).append(encoded);
  }
  write_all(open_file(path, O_WRONLY | O_CREAT | O_TRUNC).get(), contents, path.native());
}

}  // namespace stoker
