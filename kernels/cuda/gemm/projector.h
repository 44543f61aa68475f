#pragma once

#include <vector>

#include "kernels/cuda/gemm/lt_gemm.h"
#include "kernels/cuda/gemm/projection.h"

namespace stoker::cuda {

// Computes projections by any kind of method. Inputs and outputs must have room for row_bucket(rows) rows, and the
// extra rows of an output are left undefined. Its work must not run on two streams at once.
class Projector {
 public:
  // Device memory for the steps that a GEMM cannot fuse. The caller owns it, and may use it between projections.
  struct Scratch {
    Bf16* normed = nullptr;   // as large as any input that has a norm, and any output of Finish::kAdd in FP8
    Bf16* gate_up = nullptr;  // twice as large as any output of Finish::kSwiGlu
    Fp8Rows quantized;        // as large as any input in FP8
    Bf16* parts = nullptr;    // kLargePartValues
  };

  explicit Projector(Scratch scratch) : scratch_(scratch) {}

  // The methods worth timing.
  std::vector<Method> candidates(const ProjectionShape& shape) const;

  std::vector<LtFamily> families(const ProjectionShape& shape) const;

  bool supports(const ProjectionShape& shape, const Method& method) const;

  // `method` supports the shape, or that with row_bucket(rows) rows.
  void run(const Projection& projection, const Method& method, cudaStream_t stream) const;

  // The same, but for Finish::kAdd it may return parts that are still to be added. They lie in the scratch memory. The
  // next projection can take them as its addend, which saves a kernel.
  [[nodiscard]] Parts start(const Projection& projection, const Method& method, cudaStream_t stream) const;

  // The matrix product that cuBLASLt would be asked for, without norm or further steps.
  Projection bare_product(const Projection& projection) const;

  // In FP8, enqueues the quantisation of the input. Returns what is left to do.
  Projection quantized(const Projection& projection, cudaStream_t stream) const;

 private:
  // Enqueues the norm, if there is one. Returns what is left to do.
  Projection normed(const Projection& projection, cudaStream_t stream) const;
  Parts start_large(const Projection& projection, LargeVariant variant, cudaStream_t stream) const;
  Parts start_library(const Projection& projection, const LtAlgorithm& algorithm, cudaStream_t stream) const;

  Scratch scratch_;
  LtGemm library_;
};

}  // namespace stoker::cuda
