#include "kernels/cuda/elementwise/elementwise.h"

#include <numbers>

#include "kernels/cuda/elementwise/rope_store.cuh"
#include "kernels/cuda/elementwise/row_math.cuh"

namespace stoker::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRopeThreads = 128;  // most models then leave no block half empty

__device__ void copy_row(const Bf16* from, int width, float scale, Bf16* to) {
  for (int column = threadIdx.x * kPackElements; column < width; column += kThreads * kPackElements) {
    Pack pack = Pack::load(from + column);
    for (float& value : pack.values) value *= scale;
    pack.store(to + column);
  }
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

__global__ void gate_kernel(const Bf16* gate_up, int width, Activation activation, Bf16* output) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPackElements;
  if (column >= width) return;
  const Bf16* gate = gate_up + 2 * row * width + column;
  gated(Pack::load(gate), Pack::load(gate + width), activation).store(output + row * width + column);
}

__global__ void parts_kernel(const Parts parts, int width, bool add, Bf16* output) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPackElements;
  if (column < width && parts.column_scales != nullptr) prefetch(parts.column_scales + column);
  begin_kernel();
  if (column >= width) return;
  output += int64_t{blockIdx.x} * width + column;
  const Pack before = add ? Pack::load(output) : Pack{};
  Pack result = sum_of(parts, width, column);
  apply_scales(parts, column, result);
  result += before;
  result.store(output);
}

// Eight values from the first half of a head, and the eight that they rotate with.
struct HeadPart {
  Pack first;
  Pack second;

  __device__ static HeadPart load(const Bf16* from, int half) { return {Pack::load(from), Pack::load(from + half)}; }
};

template <int kMostParts>
__global__ void rope_kernel(const Parts products, Bf16* qkv, const RopeStore rope) {
  const int head_dim = rope.layout.head_dim;
  const int half = head_dim / 2;
  const int threads_per_head = half / kPackElements;
  const int thread = blockIdx.y * kRopeThreads + threadIdx.x;
  const int head = thread / threads_per_head;
  const int offset = thread % threads_per_head * kPackElements;
  const bool exists = head < rope.all_heads();
  const int64_t row_index = blockIdx.x;
  const int width = rope.all_heads() * head_dim;
  const int column = head * head_dim + offset;
  if (exists && products.column_scales != nullptr) {
    prefetch(products.column_scales + column);
    prefetch(products.column_scales + column + half);
  }
  begin_kernel();
  const int32_t slot = rope.slots[row_index];

  HeadPart part{};
  HeadPart rotations{};  // four cosines and sines in each
  if (exists) {
    const auto* first = reinterpret_cast<const float*>(rope.rotations + row_index * half + offset);
    if (rope.is_rotated(head)) rotations = {Pack::load(first), Pack::load(first + kPackElements)};
    part = {sum_of<kMostParts>(products, width, column), sum_of<kMostParts>(products, width, column + half)};
    apply_scales(products, column, part.first);
    apply_scales(products, column + half, part.second);
  }
  if (exists && rope.bias != nullptr) {
    const HeadPart bias = HeadPart::load(rope.bias + column, half);
    part.first += bias.first;
    part.second += bias.second;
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
#pragma unroll
    for (int i = 0; i < kPackElements; ++i) {
      const Pack& four = i < kPackElements / 2 ? rotations.first : rotations.second;
      rotate(part.first[i], part.second[i], {four[2 * i % kPackElements], four[2 * i % kPackElements + 1]});
    }
  }
  const HeadPlace place(rope, qkv + row_index * width, head, slot);
  place.store(offset, part.first);
  place.store(offset + half, part.second);
}

LaunchShape over_rows(int rows, int threads_per_row = kThreads, int block = kThreads) {
  return {.grid = dim3(rows, ceil_div(threads_per_row, block)), .block = dim3(block)};
}

}  // namespace

void embed(const Embedding& embedding, cudaStream_t stream) {
  launch(embed_kernel, over_rows(embedding.rows), stream, embedding);
}

void gather_rows(const Bf16* input, const int32_t* indices, int rows, int width, Bf16* output, cudaStream_t stream) {
  launch(gather_kernel, over_rows(rows), stream, input, indices, width, output);
}

void apply_gate(const Bf16* gate_up, int rows, int width, Activation activation, Bf16* output, cudaStream_t stream) {
  launch(gate_kernel, over_rows(rows, width / kPackElements), stream, gate_up, width, activation, output);
}

void finish_parts(const Parts& parts, int rows, int width, bool add, Bf16* output, cudaStream_t stream) {
  launch(parts_kernel, over_rows(rows, width / kPackElements), stream, parts, width, add, output);
}

void rope_and_store(const Parts& products, Bf16* qkv, int rows, const RopeStore& rope, cudaStream_t stream) {
  const int threads_per_row = rope.all_heads() * rope.layout.head_dim / (2 * kPackElements);
  launch(products.count == 1 ? rope_kernel<1> : rope_kernel<Parts::kMost>,
         over_rows(rows, threads_per_row, kRopeThreads), stream, products, qkv, rope);
}

}  // namespace stoker::cuda
