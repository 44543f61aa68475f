#include <algorithm>
#include <set>

#include "base/format.h"
#include "kernels/cuda/gemm/large_gemm.h"
#include "kernels/cuda/gemm/projector.h"
#include "kernels/cuda/gemm/tuner.h"
#include "kernels/reference/layers.h"
#include "tools/bench/kernels/cases.h"

namespace stoker::bench {
namespace {

constexpr int kRowCounts[] = {1, 16, 128, 1024, 8192};
constexpr int kMaxRows = std::ranges::max(kRowCounts);
constexpr int kCheckedColumns = 256;

struct Matrix {
  const char* name;
  int columns;
  int inner;
  int max_rows = kMaxRows;

  size_t elements() const { return size_t{1} * columns * inner; }
};

// Those of Llama-3.2-1B and Llama-3.1-8B. Logits are taken of one row for each sequence, so never of thousands.
constexpr Matrix kMatrices[] = {{"1B qkv", 3072, 2048},           {"1B out", 2048, 2048},
                                {"1B gate and up", 16384, 2048},  {"1B down", 2048, 8192},
                                {"1B logits", 128256, 2048, 128}, {"8B qkv", 6144, 4096},
                                {"8B out", 4096, 4096},           {"8B gate and up", 28672, 4096},
                                {"8B down", 4096, 14336},         {"8B logits", 128256, 4096, 128}};

// Compares the first and last columns of the first and last rows.
double corner_error(const Result& result, const cuda::Projection& product) {
  const auto [columns, inner, finish, rows, fp8, sms, experts, per_token] = product.shape;
  double error = 0;
  for (const size_t column : {0, columns - kCheckedColumns}) {
    const std::vector<Bf16> weights = cuda::to_host(product.weights + column * inner, kCheckedColumns * inner);
    for (const size_t row : std::set{0, rows - 1}) {
      const auto input = reference::to_floats(cuda::to_host(product.input + row * inner, inner));
      const Bf16* output = static_cast<Bf16*>(product.output) + row * cuda::output_stride(product.shape) + column;
      const auto actual = reference::to_floats(cuda::to_host(output, kCheckedColumns));
      error = std::max(error, checked_error(result, actual, reference::matmul(input, weights, inner)));
    }
  }
  return error;
}

// Times bare products, each by the method that a worker's tuner would choose for it.
class GemmBench {
 public:
  explicit GemmBench(const cuda::Stream& stream) : stream_(stream) {}

  Result measure(const Matrix& matrix, const cuda::DeviceBuffer<Bf16>& weights, int rows) {
    const cuda::ProjectionShape shape{.columns = matrix.columns, .inner = matrix.inner, .rows = rows};
    const size_t input_elements = size_t{1} * rows * matrix.inner;
    const size_t output_elements = size_t{1} * rows * cuda::output_stride(shape);
    Result result{.kind = "gemm",
                  .name = formatted("{}, {} x {} x {}", matrix.name, rows, matrix.columns, matrix.inner),
                  .shape = {{"rows", rows}, {"columns", matrix.columns}, {"inner", matrix.inner}},
                  .flops = 2.0 * rows * matrix.elements(),
                  .bytes = 1.0 * (matrix.elements() + input_elements + output_elements) * sizeof(Bf16),
                  .copies = static_cast<int>(weights.size() / matrix.elements())};
    const auto layers = [&](const cuda::DeviceBuffer<Bf16>& input, const cuda::DeviceBuffer<Bf16>& output) {
      std::vector<cuda::Projection> products(result.copies, {shape, input.data(), {}, weights.data(), output.data()});
      for (int copy = 0; copy < result.copies; ++copy) products[copy].weights += copy * matrix.elements();
      return products;
    };

    // The tuner overwrites the input and the output, so it gets its own.
    const cuda::Method method = tuner_.fastest(
        layers(poisoned_values(input_elements), poisoned_values(output_elements)), projector_.candidates(shape));
    const auto input = random_values(input_elements, 2);
    const auto output = poisoned_values(output_elements);
    const std::vector<cuda::Projection> products = layers(input, output);
    projector_.run(products.back(), method, stream_);
    result.error = corner_error(result, products.back());
    result.timing =
        time_in_turn(stream_, result.copies, [&](int copy) { projector_.run(products[copy], method, stream_); });
    return result;
  }

 private:
  const cuda::Stream& stream_;
  cuda::DeviceBuffer<Bf16> parts_{cuda::kLargePartValues};
  cuda::Projector projector_{{.parts = parts_.data()}};
  cuda::Tuner tuner_{projector_, stream_};
};

}  // namespace

std::vector<Result> measure_gemm(const cuda::Stream& stream) {
  GemmBench bench(stream);
  std::vector<Result> results;
  for (const Matrix& matrix : kMatrices) {
    const auto weights = random_values(copies_to_defeat_l2(matrix.elements() * sizeof(Bf16)) * matrix.elements(), 1);
    for (const int rows : kRowCounts) {
      if (rows <= matrix.max_rows) results.push_back(bench.measure(matrix, weights, rows));
    }
  }
  return results;
}

}  // namespace stoker::bench
