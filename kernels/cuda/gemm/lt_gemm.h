#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda {

// The values that the settings of the algorithms with one id can take. Most of their combinations do not exist.
struct LtFamily {
  static constexpr int kOrderedReduction = 2;  // the one LtAlgorithm::reduction that sums in float, in a fixed order

  int id = 0;
  std::vector<int> tiles;
  std::vector<int> stages;
  std::vector<int> clusters;
  bool splits = false;  // with kOrderedReduction
  bool swizzles = false;
  int max_custom = 0;
};

// Matrix products through cuBLASLt, for shapes that are a gemm_of(). The library is loaded by the first object made,
// because loading it takes 60 ms and 90 MiB, which a process that only copies weights need not pay.
// The products share a workspace, so they must not run on two streams at once.
class LtGemm {
 public:
  static constexpr size_t kWorkspaceBytes = size_t{16} << 20;

  LtGemm();
  ~LtGemm();

  static size_t library_version();

  // The library's best guesses, all of them deterministic.
  std::vector<LtAlgorithm> suggest(const ProjectionShape& shape) const;

  std::vector<LtFamily> families(const ProjectionShape& shape) const;

  bool supports(const ProjectionShape& shape, const LtAlgorithm& algorithm) const;

  // The projection's norm is not applied. In FP8, which the library has for sm_90 alone, it reads `fp8_input`,
  // and applies the scales unless scales_afterwards().
  void multiply(const Projection& projection, const LtAlgorithm& algorithm, cudaStream_t stream) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stoker::cuda
