#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/fd.h"

namespace stoker {

// An open safetensors file whose header has been checked against its size. Any thread may call.
class SafetensorsFile {
 public:
  enum class Type : uint8_t { kBf16, kF16, kF32, kFp8, kOther };

  struct Tensor {
    std::string name;
    std::string type_name;
    Type type = Type::kOther;
    std::vector<int64_t> shape;
    uint64_t begin = 0;  // in bytes from the start of the file
    uint64_t end = 0;
  };

  // Throws a bad-input Error that names `path` unless the tensors fill the file exactly, without overlap.
  SafetensorsFile(UniqueFd file, std::string path);

  const std::string& path() const { return path_; }
  const std::vector<Tensor>& tensors() const { return tensors_; }

  // Fills `into` with a tensor's values from number `first` on, as bf16. The type must be kBf16, kF16 or kF32.
  void read_as_bf16(const Tensor& tensor, uint64_t first, std::span<std::byte> into) const;
  // The same without rounding.
  std::vector<float> read_floats(const Tensor& tensor, uint64_t first, size_t count) const;
  // Fills `into` with a tensor's bytes from `offset` on.
  void read_bytes(const Tensor& tensor, uint64_t offset, std::span<std::byte> into) const;

 private:
  UniqueFd file_;
  std::string path_;
  std::vector<Tensor> tensors_;
};

}  // namespace stoker
