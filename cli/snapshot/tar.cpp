#include "cli/snapshot/tar.h"

#include <unistd.h>
#include <zstd.h>

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/fd.h"
#include "base/parallel.h"
#include "base/text.h"
#include "base/units.h"
#include "supervisor/snapshot/saved_regions.h"

namespace stoker {
namespace {

constexpr size_t kRecordBytes = 512;
constexpr size_t kMaxPaddingBytes = kMiB;
constexpr int kMaxFoldersInARow = 8;

// A field of a ustar header.
struct Field {
  size_t offset;
  size_t bytes;

  std::string_view in(std::string_view header) const { return header.substr(offset, bytes); }
  std::string_view text_in(std::string_view header) const { return in(header).substr(0, in(header).find('\0')); }
  void set(std::string& header, std::string_view value) const { value.copy(header.data() + offset, bytes); }
};

constexpr Field kName{0, 100}, kMode{100, 8}, kUser{108, 8}, kGroup{116, 8}, kSize{124, 12}, kTime{136, 12};
constexpr Field kChecksum{148, 8}, kType{156, 1}, kMagic{257, 8}, kNamePrefix{345, 155};

uint64_t checksum_of(std::string header) {
  kChecksum.set(header, "        ");
  uint64_t sum = 0;
  for (const char byte : header) sum += static_cast<uint8_t>(byte);
  return sum;
}

// Octal holds less than 8 GiB. Beyond that, GNU tar's way: a set top bit, and then big-endian bytes.
std::string size_text(uint64_t bytes) {
  if (bytes < 8 * kGiB) return formatted("{:011o}", bytes);
  std::string text("\x80\0\0\0", 4);
  for (int shift = 56; shift >= 0; shift -= 8) text += static_cast<char>(bytes >> shift);
  return text;
}

uint64_t number_in(std::string_view header, const Field& field) {
  uint64_t value = 0;
  if (field.in(header).starts_with(std::string_view("\x80\0\0\0", 4))) {
    for (const char byte : field.in(header).substr(4)) value = value << 8 | static_cast<uint8_t>(byte);
    return value;
  }
  const std::string_view digits = trim(field.text_in(header));
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, 8);
  if (error != std::errc() || end != digits.data() + digits.size()) fail("it is not a tar archive, or is damaged");
  return value;
}

}  // namespace

TarWriter::TarWriter(int fd) : fd_(fd), context_(ZSTD_createCCtx(), ZSTD_freeCCtx), output_(kMiB, '\0') {
  if (!context_) throw std::bad_alloc();
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_checksumFlag, 1);
  ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_nbWorkers, usable_cores());  // refused by a single-threaded library
}

void TarWriter::begin_file(const std::string& name, uint64_t bytes) {
  if (name.size() > kName.bytes) fail("the name {} is too long for an archive", name);
  pad();
  std::string header(kRecordBytes, '\0');
  kName.set(header, name);
  kMode.set(header, "0000600");
  for (const Field& field : {kUser, kGroup, kTime, kType}) field.set(header, "0");
  kSize.set(header, size_text(bytes));
  kMagic.set(header, std::string("ustar") + '\0' + "00");
  kChecksum.set(header, formatted("{:07o}", checksum_of(header)));
  write(header);
}

void TarWriter::write(std::string_view bytes) {
  compress(bytes, false);
  position_ += bytes.size();
}

void TarWriter::finish() {
  pad();
  compress(std::string(2 * kRecordBytes, '\0'), true);
}

void TarWriter::pad() { write(std::string(round_up(position_, kRecordBytes) - position_, '\0')); }

void TarWriter::compress(std::string_view bytes, bool last) {
  ZSTD_inBuffer in{bytes.data(), bytes.size(), 0};
  for (bool more = last || !bytes.empty(); more;) {
    ZSTD_outBuffer out{output_.data(), output_.size(), 0};
    const size_t pending = ZSTD_compressStream2(context_.get(), &out, &in, last ? ZSTD_e_end : ZSTD_e_continue);
    if (ZSTD_isError(pending) != 0) fail("cannot compress the archive: {}", ZSTD_getErrorName(pending));
    write_all(fd_, std::string_view(output_).substr(0, out.pos), "the archive");
    more = last ? pending != 0 : in.pos < in.size;
  }
}

TarReader::TarReader(int fd) : fd_(fd), context_(ZSTD_createDCtx(), ZSTD_freeDCtx) {
  if (!context_) throw std::bad_alloc();
}

std::optional<TarEntry> TarReader::next() {
  for (int folders = 0; folders < kMaxFoldersInARow; ++folders) {
    const std::string header = decompress(kRecordBytes);
    if (is_zero(header)) {
      expect_end();
      return std::nullopt;
    }
    if (number_in(header, kChecksum) != checksum_of(header)) fail("it is not a tar archive, or is damaged");
    const std::string_view prefix = kNamePrefix.text_in(header);
    const std::string name = formatted("{}{}{}", prefix, prefix.empty() ? "" : "/", kName.text_in(header));
    if (name.starts_with('/') || ('/' + name + '/').find("/../") != std::string::npos) {
      fail("its entry {} leads out of the snapshot", one_line(name));
    }
    const char type = kType.in(header).front();
    if (type == '0' || type == '\0') return TarEntry{name, number_in(header, kSize)};
    if (type != '5') fail("its entry {} is a link or a special file", one_line(name));
  }
  fail("it has folders that no snapshot has");
}

void TarReader::read(const TarEntry& entry, const std::function<void(std::string_view)>& take) {
  for (uint64_t left = entry.bytes; left > 0; left -= std::min(left, kBlockBytes)) {
    take(decompress(std::min(left, kBlockBytes)));
  }
  decompress(round_up(entry.bytes, kRecordBytes) - entry.bytes);
}

// Reading on to the end of the input is what makes zstd look at its checksum.
void TarReader::expect_end() {
  const std::string rest = decompress_up_to(kMaxPaddingBytes);
  if (rest.size() == kMaxPaddingBytes || !is_zero(rest)) fail("it goes on after its end");
  if (!frame_ended_) fail("it is truncated");
}

std::string TarReader::decompress(size_t bytes) {
  std::string got = decompress_up_to(bytes);
  if (got.size() < bytes) fail("it is truncated");
  return got;
}

std::string TarReader::decompress_up_to(size_t bytes) {
  std::string result(bytes, '\0');
  ZSTD_outBuffer out{result.data(), result.size(), 0};
  while (out.pos < out.size) {
    if (input_used_ == input_.size()) {
      input_.resize(ZSTD_DStreamInSize());
      const ssize_t got = TEMP_FAILURE_RETRY(::read(fd_, input_.data(), input_.size()));
      if (got < 0) fail_errno("it cannot be read");
      input_.resize(got);
      input_used_ = 0;
    }
    if (input_.empty() && frame_ended_) break;
    ZSTD_inBuffer in{input_.data(), input_.size(), input_used_};
    const size_t before = out.pos;
    const size_t wanted = ZSTD_decompressStream(context_.get(), &out, &in);
    if (ZSTD_isError(wanted) != 0) fail("it is not a zstd file, or is damaged: {}", ZSTD_getErrorName(wanted));
    input_used_ = in.pos;
    frame_ended_ = wanted == 0;
    if (input_.empty() && out.pos == before) break;
  }
  result.resize(out.pos);
  return result;
}

}  // namespace stoker
