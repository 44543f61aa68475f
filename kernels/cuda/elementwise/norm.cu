// The operations that need a whole row before they can write any of it: RMS norms and quantisation. A block takes one
// row. It measures the row and then writes it, and in between keeps as much as it can in registers.

#include <algorithm>
#include <bit>

#include "kernels/cuda/elementwise/row_math.cuh"

namespace stoker::cuda {
namespace {

constexpr int kMostThreads = 512;
// Above this the blocks take turns on the SMs, and more loads for each thread keep the memory busier.
constexpr int kFewRows = 512;

enum class Output : uint8_t { kStore, kAdd, kFp8 };

struct Job : Quantization {
  Bf16* normed = nullptr;  // in place of the FP8 output
};

// Eight inputs, and what they are multiplied by: the norm's weights, or the up beside a gate.
struct Loaded {
  uint4 values;
  uint4 factors;
};

class Row {
 public:
  __device__ explicit Row(const Job& job)
      : job_(job), input_(const_cast<Bf16*>(job.input) + int64_t{blockIdx.x} * job.width * (job.gated ? 2 : 1)) {}

  __device__ Loaded load(int column) const {
    const Bf16* factors = job_.gated ? input_ + job_.width : job_.norm.weights;
    Loaded loaded{};
    if (column < job_.width) loaded.values = *reinterpret_cast<const uint4*>(input_ + column);
    if (column < job_.width && factors != nullptr) loaded.factors = *reinterpret_cast<const uint4*>(factors + column);
    return loaded;
  }

  // All but the norm's division by the root mean square, which is the same for the whole row.
  __device__ Pack numbers_of(const Loaded& loaded) const {
    Pack pack = Pack::of(loaded.values);
    const Pack factors = Pack::of(loaded.factors);
    if (job_.gated) return gated(pack, factors, job_.activation);
    for (int i = 0; i < kPackElements && job_.norm.weights != nullptr; ++i) pack[i] *= factors[i];
    return pack;
  }

  // Once for each column. It returns numbers_of() the input with its addend.
  template <bool kMayAdd>
  __device__ Pack measure(Loaded loaded, int column) {
    if (kMayAdd && job_.addend.count > 0) {
      Pack sum = sum_of(job_.addend, job_.width, column);
      apply_scales(job_.addend, column, sum);
      sum += Pack::of(loaded.values);
      *reinterpret_cast<uint4*>(input_ + column) = loaded.values = sum.as_bf16();
    }
    if (job_.norm.weights != nullptr) squares_ += Pack::of(loaded.values).sum_of_squares();
    const Pack numbers = numbers_of(loaded);
    largest_ = fmaxf(largest_, numbers.largest());
    return numbers;
  }

  // The whole block calls these two.
  __device__ float norm_scale() const {
    return job_.norm.weights != nullptr ? inverse_rms(block_reduce(squares_, Sum{}), job_.width, job_.norm.epsilon) : 1;
  }
  __device__ float largest() const { return block_reduce(largest_, Max{}); }

 private:
  const Job& job_;
  Bf16* input_;
  float squares_ = 0;
  float largest_ = 0;
};

template <Output kOutput>
__device__ void write(const Job& job, int column, Pack numbers, float factor) {
  const int64_t at = int64_t{blockIdx.x} * job.width + column;
  if constexpr (kOutput == Output::kFp8) {
    *reinterpret_cast<uint2*>(job.output.values + at) = numbers.as_fp8(factor);
  } else {
    for (float& number : numbers.values) number *= factor;
    if constexpr (kOutput == Output::kAdd) numbers += Pack::load(job.normed + at);
    numbers.store(job.normed + at);
  }
}

// The registers have room for an addend only if a thread holds a single pack.
template <Output kOutput, int kHeld>
__global__ void __launch_bounds__(kMostThreads, 2) row_kernel(const __grid_constant__ Job job) {
  const auto column_of = [](int pack) -> int { return (pack * blockDim.x + threadIdx.x) * kPackElements; };
#pragma unroll 1
  for (int pack = 0; job.norm.weights != nullptr && column_of(pack) < job.width; ++pack) {
    prefetch(job.norm.weights + column_of(pack));
    if (job.addend.column_scales != nullptr) prefetch(job.addend.column_scales + column_of(pack));
  }
  begin_kernel();

  Row row(job);
  Loaded loaded[kHeld];
  Pack held[kHeld];
#pragma unroll
  for (int pack = 0; pack < kHeld; ++pack) loaded[pack] = row.load(column_of(pack));
#pragma unroll
  for (int pack = 0; pack < kHeld; ++pack) {
    if (column_of(pack) < job.width) held[pack] = row.measure<kHeld == 1>(loaded[pack], column_of(pack));
  }
#pragma unroll 1
  for (int pack = kHeld; column_of(pack) < job.width; ++pack)
    row.measure<kHeld == 1>(row.load(column_of(pack)), column_of(pack));

  float factor = row.norm_scale();
  if constexpr (kOutput == Output::kFp8) {
    const float scale = fp8_scale(row.largest());
    if (threadIdx.x == 0) job.output.scales[blockIdx.x] = scale * factor;
    factor = 1 / scale;
  }
#pragma unroll
  for (int pack = 0; pack < kHeld; ++pack) {
    if (column_of(pack) < job.width) write<kOutput>(job, column_of(pack), held[pack], factor);
  }
#pragma unroll 1
  for (int pack = kHeld; column_of(pack) < job.width; ++pack) {
    write<kOutput>(job, column_of(pack), row.numbers_of(row.load(column_of(pack))), factor);
  }
}

template <Output kOutput>
void launch_rows(const Job& job, cudaStream_t stream) {
  constexpr int kHeld = 4;
  const int packs = job.width / kPackElements;
  const int wanted = job.rows > kFewRows && job.addend.count == 0 ? ceil_div(packs, kHeld) : packs;
  const int threads = std::clamp<int>(std::bit_ceil<unsigned>(wanted), kWarpSize, kMostThreads);
  const bool holds_one = packs <= threads || job.addend.count > 0;
  launch(holds_one ? row_kernel<kOutput, 1> : row_kernel<kOutput, kHeld>,
         {.grid = dim3(job.rows), .block = dim3(threads)}, stream, job);
}

}  // namespace

void rms_norm(const Bf16* input, const Parts& addend, int rows, int width, RmsNorm norm, Bf16* output,
              cudaStream_t stream) {
  launch_rows<Output::kStore>({{.input = input, .rows = rows, .width = width, .norm = norm, .addend = addend}, output},
                              stream);
}

void add_rms_norm(const Bf16* input, int rows, int width, RmsNorm norm, Bf16* sums, cudaStream_t stream) {
  launch_rows<Output::kAdd>({{.input = input, .rows = rows, .width = width, .norm = norm}, sums}, stream);
}

void quantize(const Quantization& quantization, cudaStream_t stream) {
  launch_rows<Output::kFp8>({quantization}, stream);
}

}  // namespace stoker::cuda
