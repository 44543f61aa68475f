#pragma once

#include <cstdint>
#include <random>
#include <span>

#include "kernels/cuda/gemm/lt_gemm.h"

namespace stoker::tune {

// Makes new cuBLASLt algorithms from good ones. Many of them do not exist, but all are deterministic if their parents
// are.
class Breeder {
 public:
  explicit Breeder(uint64_t seed) : random_(seed) {}

  // `parents` are in order, the best first. They may be none, but `families` must not be empty.
  cuda::LtAlgorithm child(std::span<const cuda::LtAlgorithm> parents, std::span<const cuda::LtFamily> families);

 private:
  size_t below(size_t limit) { return random_() % limit; }
  int one_of(std::span<const int> values) { return values.empty() ? 0 : values[below(values.size())]; }
  const cuda::LtAlgorithm& tournament(std::span<const cuda::LtAlgorithm> parents);
  void mutate(cuda::LtAlgorithm& algorithm, const cuda::LtFamily& family);

  std::mt19937_64 random_;
};

}  // namespace stoker::tune
