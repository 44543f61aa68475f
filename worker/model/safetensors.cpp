#include "worker/model/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <tuple>

#include "base/error.h"
#include "base/json_node.h"
#include "base/text.h"
#include "base/units.h"
#include "kernels/common/bf16.h"

namespace stoker {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian, and is read as it lies");

using Tensor = SafetensorsFile::Tensor;
using Type = SafetensorsFile::Type;

constexpr uint64_t kMaxHeaderBytes = 16 * kMiB;
constexpr int64_t kMaxTensorBytes = int64_t{1} << 50;

Type type_named(std::string_view name) {
  if (name == "BF16") return Type::kBf16;
  if (name == "F16") return Type::kF16;
  if (name == "F8_E4M3") return Type::kFp8;
  return name == "F32" ? Type::kF32 : Type::kOther;
}

std::string read_header(int fd, const std::string& path) {
  const uint64_t file_bytes = size_of(fd);
  uint64_t header_bytes = 0;
  if (file_bytes < sizeof header_bytes)
    fail_input("{} is truncated: it has {} bytes; fetch it again", path, file_bytes);
  read_exactly_at(fd, std::as_writable_bytes(std::span(&header_bytes, 1)), 0, path);
  if (header_bytes == 0 || header_bytes > kMaxHeaderBytes) {
    fail_input("{} is not a safetensors file: it gives its header {} bytes", path, header_bytes);
  }
  if (sizeof header_bytes + header_bytes > file_bytes) {
    fail_input("{} is truncated inside its header; fetch it again", path);
  }
  std::string header(header_bytes, '\0');
  read_exactly_at(fd, std::as_writable_bytes(std::span(header)), sizeof header_bytes, path);
  return header;
}

Tensor parse_tensor(const std::string& name, const JsonNode& entry, uint64_t data_begin) {
  Tensor tensor{.name = name, .type_name = entry["dtype"].text()};
  tensor.type = type_named(tensor.type_name);
  const JsonNode offsets = entry["data_offsets"];
  const std::vector<JsonNode> ends = offsets.elements();
  if (ends.size() != 2) offsets.refuse("it must be two offsets");
  const int64_t begin = ends[0].integer(0, kMaxTensorBytes);
  const int64_t end = ends[1].integer(begin, kMaxTensorBytes);
  tensor.begin = data_begin + begin;
  tensor.end = data_begin + end;

  int64_t bytes = tensor.type == Type::kF32 ? 4 : (tensor.type == Type::kFp8 ? 1 : 2);
  for (const JsonNode& size : entry["shape"].elements()) {
    tensor.shape.push_back(size.integer(0, kMaxTensorBytes / std::max<int64_t>(bytes, 1)));
    bytes *= tensor.shape.back();
  }
  if (tensor.type != Type::kOther && bytes != end - begin) {
    offsets.refuse(formatted("the tensor's shape and type take {} bytes", bytes));
  }
  return tensor;
}

void check_coverage(const std::vector<Tensor>& sorted, uint64_t data_begin, uint64_t file_bytes,
                    const std::string& path) {
  uint64_t end = data_begin;
  for (const Tensor& tensor : sorted) {
    if (tensor.begin != end) {
      fail_input("{} is corrupt: the tensor {} {}", path, one_line(tensor.name),
                 tensor.begin < end ? "overlaps another" : "follows a gap");
    }
    end = tensor.end;
  }
  if (file_bytes < end) fail_input("{} is truncated: it has {} of {} bytes; fetch it again", path, file_bytes, end);
  if (file_bytes > end) fail_input("{} is corrupt: {} bytes follow its last tensor", path, file_bytes - end);
}

float widen(float value) { return value; }

float widen(uint16_t half) {
  const uint32_t magnitude = uint32_t{half & 0x7fffU} << 13;
  // The product moves the exponent to float's bias, and is right for subnormal values too.
  const auto finite = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112F);
  const uint32_t special = (half & 0x7c00U) == 0x7c00U ? 0x7f800000 : 0;
  return std::bit_cast<float>(finite | special | uint32_t{half & 0x8000U} << 16);
}

template <typename Stored>
void read_rounded(int fd, uint64_t offset, std::span<std::byte> into, const std::string& path) {
  constexpr size_t kBlockValues = 8192;
  std::array<Stored, kBlockValues> stored{};
  std::array<Bf16, kBlockValues> rounded;
  for (; !into.empty(); offset += sizeof stored) {
    const size_t count = std::min(kBlockValues, into.size() / sizeof(Bf16));
    read_exactly_at(fd, std::as_writable_bytes(std::span(stored).first(count)), offset, path);
    // A loop of fixed length is vectorised at -O2.
    for (size_t i = 0; i < kBlockValues; ++i) rounded[i].bits = to_bf16(widen(stored[i])).bits;
    std::memcpy(into.data(), rounded.data(), count * sizeof(Bf16));
    into = into.subspan(std::min(into.size(), sizeof rounded));
  }
}

}  // namespace

SafetensorsFile::SafetensorsFile(UniqueFd file, std::string path) : file_(std::move(file)), path_(std::move(path)) {
  const std::string header = read_header(file_.get(), path_);
  const uint64_t data_begin = sizeof(uint64_t) + header.size();
  for (const auto& [name, entry] : JsonNode::parse(header, "the header of " + path_).members()) {
    if (name != "__metadata__") tensors_.push_back(parse_tensor(name, entry, data_begin));
  }
  std::ranges::sort(tensors_, {}, [](const Tensor& tensor) { return std::tie(tensor.begin, tensor.end); });
  check_coverage(tensors_, data_begin, size_of(file_.get()), path_);
}

void SafetensorsFile::read_as_bf16(const Tensor& tensor, uint64_t first, std::span<std::byte> into) const {
  if (tensor.type == Type::kF32) {
    read_rounded<float>(file_.get(), tensor.begin + first * sizeof(float), into, path_);
  } else if (tensor.type == Type::kF16) {
    read_rounded<uint16_t>(file_.get(), tensor.begin + first * sizeof(uint16_t), into, path_);
  } else {
    read_bytes(tensor, first * sizeof(Bf16), into);
  }
}

std::vector<float> SafetensorsFile::read_floats(const Tensor& tensor, uint64_t first, size_t count) const {
  std::vector<float> values(count);
  if (tensor.type == Type::kF32) {
    read_bytes(tensor, first * sizeof(float), std::as_writable_bytes(std::span(values)));
    return values;
  }
  std::vector<uint16_t> halves(count);
  read_bytes(tensor, first * sizeof(uint16_t), std::as_writable_bytes(std::span(halves)));
  std::ranges::transform(halves, values.begin(),
                         [&](uint16_t bits) { return tensor.type == Type::kF16 ? widen(bits) : to_float({bits}); });
  return values;
}

void SafetensorsFile::read_bytes(const Tensor& tensor, uint64_t offset, std::span<std::byte> into) const {
  read_exactly_at(file_.get(), into, tensor.begin + offset, path_);
}

}  // namespace stoker
