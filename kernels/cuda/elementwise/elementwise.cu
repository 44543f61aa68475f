#include "kernels/cuda/elementwise/elementwise.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "kernels/cuda/support/device_math.cuh"
#include "kernels/cuda/support/launch.cuh"

namespace stoker::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kQuantizeThreads = 512;  // a row's scale needs all of it in one block

// These kernels are short and use few resources, so the one after them may as well get ready at once.
__device__ void begin_kernel() {
  let_next_kernel_start();
  wait_for_earlier_kernels();
}

__device__ void copy_row(const Bf16* from, int width, float scale, Bf16* to) {
  for (int column = threadIdx.x * kPackElements; column < width; column += kThreads * kPackElements) {
    Pack pack = Pack::load(from + column);
    for (float& value : pack.values) value *= scale;
    pack.store(to + column);
  }
}

__device__ Pack gated(Pack gate, const Pack& up, Activation activation) {
  if (activation == Activation::kSilu) {
    for (int i = 0; i < kPackElements; ++i) gate[i] = swiglu(gate[i], up[i]);
    return gate;
  }
  for (int i = 0; i < kPackElements; ++i) {
    gate[i] = __fdividef(gate[i], 1 + __expf(-sigmoid_argument(Activation::kGeluTanh, gate[i]))) * up[i];
  }
  return gate;
}

// The angle is reduced in double, as sincosf() would need a stack to do it, and stacks make snapshots larger.
__device__ float2 rotation_by(float radians) {
  const double half_turns = radians * std::numbers::inv_pi;
  float2 rotation;
  sincospif(static_cast<float>(half_turns - 2 * rint(half_turns / 2)), &rotation.y, &rotation.x);
  return rotation;
}

__global__ void embed_kernel(const __grid_constant__ Embedding job) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const int32_t token = job.tokens[row];
  const int64_t id = token >= 0 ? token : job.sampled[fed_token(token)];  // fed_token() is its own inverse
  copy_row(job.table + id * job.width, job.width, job.scale, job.output + row * job.width);
#pragma unroll
  for (const RopeTable& rope : job.ropes) {
    for (int i = threadIdx.x; rope.frequencies != nullptr && i < job.frequency_count; i += kThreads) {
      const float2 rotation = rotation_by(job.positions[row] * rope.frequencies[i]);
      rope.rotations[row * job.frequency_count + i] = {rope.scale * rotation.x, rope.scale * rotation.y};
    }
  }
}

__global__ void gather_kernel(const Bf16* input, const int32_t* indices, int width, Bf16* output) {
  begin_kernel();
  copy_row(input + int64_t{indices[blockIdx.x]} * width, width, 1, output + int64_t{blockIdx.x} * width);
}

template <bool kAdd>
__global__ void rms_norm_kernel(const Bf16* input, int width, RmsNorm norm, Bf16* output) {
  const int first = threadIdx.x * kPackElements;
  constexpr int kStride = kThreads * kPackElements;
  for (int column = first; column < width; column += kStride) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(norm.weights + column));
  }
  begin_kernel();
  input += int64_t{blockIdx.x} * width;
  output += int64_t{blockIdx.x} * width;
  float squares = 0;
#pragma unroll 2
  for (int column = first; column < width; column += kStride) squares += Pack::load(input + column).sum_of_squares();
  const float scale = inverse_rms(block_reduce(squares, Sum{}), width, norm.epsilon);
  for (int column = first; column < width; column += kStride) {
    Pack pack = Pack::load(input + column);
    const Pack weights = Pack::load(norm.weights + column);
    for (int i = 0; i < kPackElements; ++i) pack[i] *= scale * weights[i];
    if constexpr (kAdd) {
      const Pack before = Pack::load(output + column);
      for (int i = 0; i < kPackElements; ++i) pack[i] += before[i];
    }
    pack.store(output + column);
  }
}

__global__ void gate_kernel(const Bf16* gate_up, int width, Activation activation, Bf16* output) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPackElements;
  if (column >= width) return;
  const Bf16* gate = gate_up + 2 * row * width + column;
  gated(Pack::load(gate), Pack::load(gate + width), activation).store(output + row * width + column);
}

// Eight numbers of a row, but for the norm's division by the root mean square, which only changes the row's scale.
__device__ Pack load_to_quantize(const Quantization& job, int column, float& squares) {
  const Bf16* row = job.input + int64_t{blockIdx.x} * job.width * (job.gated ? 2 : 1);
  Pack pack = Pack::load(row + column);
  if (job.gated) {
    pack = gated(pack, Pack::load(row + job.width + column), job.activation);
  } else if (job.norm.weights != nullptr) {
    const Pack weights = Pack::load(job.norm.weights + column);
    squares += pack.sum_of_squares();
    for (int i = 0; i < kPackElements; ++i) pack[i] *= weights[i];
  }
  return pack;
}

__global__ void __launch_bounds__(kQuantizeThreads) quantize_kernel(const Quantization job) {
  const int first = threadIdx.x * kPackElements;
  const int stride = blockDim.x * kPackElements;
  for (int column = first; job.norm.weights != nullptr && column < job.width; column += stride) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(job.norm.weights + column));
  }
  begin_kernel();
  float squares = 0;
  float largest = 0;
#pragma unroll 2
  for (int column = first; column < job.width; column += stride) {
    largest = fmaxf(largest, load_to_quantize(job, column, squares).largest());
  }
  const float scale = fp8_scale(block_reduce(largest, Max{}));
  const float norm_scale =
      job.norm.weights != nullptr ? inverse_rms(block_reduce(squares, Sum{}), job.width, job.norm.epsilon) : 1;
  if (threadIdx.x == 0) job.output.scales[blockIdx.x] = scale * norm_scale;

  const float inverse = 1 / scale;
#pragma unroll 2
  for (int column = first; column < job.width; column += stride) {
    *reinterpret_cast<uint2*>(job.output.values + int64_t{blockIdx.x} * job.width + column) =
        load_to_quantize(job, column, squares).as_fp8(inverse);
  }
}

__global__ void scale_kernel(const Scaling job) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPackElements;
  Pack scales;
  for (int i = 0; i < kPackElements && column < job.width; ++i) scales[i] = job.column_scales[column + i];
  begin_kernel();
  if (column >= job.width) return;
  const int64_t at = int64_t{blockIdx.x} * job.width + column;
  const Pack products = Pack::load(job.products + at);
  const float row_scale = job.row_scales[blockIdx.x];
  Pack result = job.sums != nullptr ? Pack::load(job.sums + at) : Pack{};
  for (int i = 0; i < kPackElements; ++i) result[i] += products[i] * (row_scale * scales[i]);
  result.store((job.sums != nullptr ? job.sums : job.products) + at);
}

// Eight values from the first half of a head, and the eight that they rotate with.
struct HeadPart {
  Pack first;
  Pack second;

  __device__ static HeadPart load(const Bf16* from, int half) { return {Pack::load(from), Pack::load(from + half)}; }
};

__global__ void rope_kernel(Bf16* qkv, const RopeStore rope) {
  begin_kernel();
  const int head_dim = rope.layout.head_dim;
  const int half = head_dim / 2;
  const int threads_per_head = half / kPackElements;
  const int thread = blockIdx.y * kThreads + threadIdx.x;
  const int head = thread / threads_per_head;
  const int offset = thread % threads_per_head * kPackElements;
  const bool exists = head < rope.all_heads();
  const int64_t row_index = blockIdx.x;
  Bf16* row = qkv + row_index * rope.all_heads() * head_dim;
  const int32_t slot = rope.slots[row_index];

  HeadPart part = exists ? HeadPart::load(row + head * head_dim + offset, half) : HeadPart{};
  if (exists && rope.bias != nullptr) {
    const HeadPart bias = HeadPart::load(rope.bias + head * head_dim + offset, half);
    for (int i = 0; i < kPackElements; ++i) {
      part.first[i] += bias.first[i];
      part.second[i] += bias.second[i];
    }
  }
  const float squares =
      warp_reduce(part.first.sum_of_squares() + part.second.sum_of_squares(), Sum{}, threads_per_head);
  if (!exists) return;

  const RmsNorm norm = head < rope.heads ? rope.q_norm : rope.k_norm;
  if (rope.is_rotated(head) && norm.weights != nullptr) {
    const float scale = inverse_rms(squares, head_dim, norm.epsilon);
    const HeadPart weights = HeadPart::load(norm.weights + offset, half);
    for (int i = 0; i < kPackElements; ++i) {
      part.first[i] *= scale * weights.first[i];
      part.second[i] *= scale * weights.second[i];
    }
  }
  if (rope.is_rotated(head)) {
    const float2* rotations = rope.rotations + row_index * half + offset;
    for (int i = 0; i < kPackElements; ++i) rotate(part.first[i], part.second[i], rotations[i]);
  }
  if (Bf16* to = rope.destination(row, head, slot)) {
    part.first.store(to + offset);
    part.second.store(to + offset + half);
  }
}

LaunchShape over_rows(int rows, int threads_per_row = kThreads) {
  return {.grid = dim3(rows, ceil_div(threads_per_row, kThreads)), .block = dim3(kThreads)};
}

}  // namespace

void embed(const Embedding& embedding, cudaStream_t stream) {
  launch(embed_kernel, over_rows(embedding.rows), stream, embedding);
}

void gather_rows(const Bf16* input, const int32_t* indices, int rows, int width, Bf16* output, cudaStream_t stream) {
  launch(gather_kernel, over_rows(rows), stream, input, indices, width, output);
}

void rms_norm(const Bf16* input, int rows, int width, RmsNorm norm, Bf16* output, cudaStream_t stream) {
  launch(rms_norm_kernel<false>, over_rows(rows), stream, input, width, norm, output);
}

void add_rms_norm(const Bf16* input, int rows, int width, RmsNorm norm, Bf16* sums, cudaStream_t stream) {
  launch(rms_norm_kernel<true>, over_rows(rows), stream, input, width, norm, sums);
}

void apply_gate(const Bf16* gate_up, int rows, int width, Activation activation, Bf16* output, cudaStream_t stream) {
  launch(gate_kernel, over_rows(rows, width / kPackElements), stream, gate_up, width, activation, output);
}

void quantize(const Quantization& quantization, cudaStream_t stream) {
  const auto packs = static_cast<unsigned>(quantization.width / kPackElements);
  const int threads = std::clamp<int>(std::bit_ceil(packs), kWarpSize, kQuantizeThreads);
  launch(quantize_kernel, {.grid = dim3(quantization.rows), .block = dim3(threads)}, stream, quantization);
}

void apply_scales(const Scaling& scaling, cudaStream_t stream) {
  launch(scale_kernel, over_rows(scaling.rows, scaling.width / kPackElements), stream, scaling);
}

void rope_and_store(Bf16* qkv, int rows, const RopeStore& rope, cudaStream_t stream) {
  const int threads_per_row = rope.all_heads() * rope.layout.head_dim / (2 * kPackElements);
  launch(rope_kernel, over_rows(rows, threads_per_row), stream, qkv, rope);
}

}  // namespace stoker::cuda
