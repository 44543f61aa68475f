#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

// The part of zstd-compressed tar that snapshots need: plain files with short names. The descriptors are borrowed.

namespace stoker {

class TarWriter {
 public:
  explicit TarWriter(int fd);

  // Exactly `bytes` must be written before the next call to either of the others.
  void begin_file(const std::string& name, uint64_t bytes);
  void write(std::string_view bytes);
  void finish();

 private:
  void pad();
  void compress(std::string_view bytes, bool last);

  int fd_;
  std::shared_ptr<ZSTD_CCtx_s> context_;
  std::string output_;
  uint64_t position_ = 0;
};

struct TarEntry {
  std::string name;
  uint64_t bytes = 0;
};

// Whatever the input, it uses bounded memory, and work in proportion to what the caller asks to read.
class TarReader {
 public:
  explicit TarReader(int fd);

  // Skips folders, and refuses links and special files. Nothing at the archive's end, once that has been checked.
  std::optional<TarEntry> next();
  // Hands over the entry's contents in a checksum's blocks. It must be called before the next entry.
  void read(const TarEntry& entry, const std::function<void(std::string_view)>& take);

 private:
  std::string decompress_up_to(size_t bytes);
  std::string decompress(size_t bytes);
  void expect_end();

  int fd_;
  std::shared_ptr<ZSTD_DCtx_s> context_;
  std::string input_;
  size_t input_used_ = 0;
  bool frame_ended_ = false;
};

}  // namespace stoker
