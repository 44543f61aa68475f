#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/cuda/gemm/projector.h"
#include "kernels/cuda/gemm/tuner.h"
#include "kernels/reference/layers.h"
#include "tests/kernels/cuda/tensors.h"

namespace stoker::cuda {
namespace {

// The rows of a step, routed on the GPU by seeded logits with many ties. Expert 1 is popular, and expert 0 shunned.
struct RoutedRows {
  RoutedRows(int row_count, int experts, int per_token, bool normalized = false)
      : rows(row_count),
        logits(reference::to_floats(testing::random_bf16(rows * experts, rows, 3))),
        choices(rows * per_token),
        counts(experts),
        members(experts * rows),
        routing{experts, per_token, normalized, rows, nullptr, experts, choices.data(), counts.data(), members.data()} {
    for (size_t i = 0; i < logits.size(); ++i) logits[i] = std::round(logits[i]) + (i % experts == 1 ? 4 : 0);
    for (int row = 0; row < rows; ++row) logits[row * experts] = -50;
    route_again();
  }

  void route_again() {
    device_logits = to_device(logits);
    routing.logits = device_logits.data();
    reset(routing, stream);
    route(routing, rows, stream);
  }

  std::vector<ExpertShare> expected() const {
    std::vector<ExpertShare> all;
    for (int row = 0; row < rows; ++row) {
      const auto own = std::span(logits).subspan(row * routing.experts, routing.experts);
      std::ranges::copy(reference::choose_experts(own, routing.per_token, routing.normalized), std::back_inserter(all));
    }
    return all;
  }

  int rows;
  std::vector<float> logits;
  DeviceBuffer<float> device_logits;
  DeviceBuffer<ExpertShare> choices;
  DeviceBuffer<int32_t> counts;
  DeviceBuffer<int32_t> members;
  Routing routing;
  Stream stream;
};

using ExpertsTest = testing::GpuTest;

TEST_F(ExpertsTest, RoutesAsTheReferenceDoes) {
  for (const auto& [experts, per_token] : {std::pair{2, 1}, {5, 5}, {128, 8}, {kMaxExperts, kMaxExpertsPerToken}}) {
    for (const bool normalized : {false, true}) {
      const RoutedRows routed(37, experts, per_token, normalized);
      const std::vector<ExpertShare> actual = to_host(routed.choices);
      for (size_t i = 0; const auto [expert, share] : routed.expected()) {
        ASSERT_EQ(actual[i].expert, expert) << i << " of " << experts;
        ASSERT_NEAR(actual[i++].share, share, 1e-5);
      }
    }
  }
}

TEST_F(ExpertsTest, LogitsThatAreNanStillGiveDistinctExperts) {
  for (const uint32_t nan : {0x7fc00000U, 0xffffffffU}) {
    RoutedRows routed(1, 5, 5);
    std::ranges::fill(routed.logits, std::bit_cast<float>(nan));
    routed.route_again();
    EXPECT_EQ(to_host(routed.counts), std::vector<int32_t>(5, 1));
  }
}

TEST_F(ExpertsTest, AddsEachRowsSharesAndClearsTheCounts) {
  constexpr int kWidth = 520;
  const RoutedRows routed(7, 70, 3);
  const testing::Tensor outputs(7 * 3 * kWidth, 1);
  const testing::Tensor sums(7 * kWidth, 2);
  add_experts(routed.routing, outputs.device.data(), 7, kWidth, sums.device.data(), routed.stream);
  std::vector<float> expected = reference::to_floats(sums.host);
  const std::vector<ExpertShare> choices = routed.expected();
  for (size_t i = 0; i < outputs.host.size(); ++i) {
    expected[i / kWidth / 3 * kWidth + i % kWidth] += choices[i / kWidth].share * to_float(outputs.host[i]);
  }
  EXPECT_LT(testing::relative_error(to_host(sums.device), expected), 3e-3);
  EXPECT_EQ(to_host(routed.counts), std::vector<int32_t>(70));
}

// SwiGLU takes a row for each token, and kStore one for each choice, as in a model.
void check_grouped(const ProjectionShape& shape) {
  SCOPED_TRACE(shape_name(shape) + ", rows " + std::to_string(shape.rows));
  const RoutedRows routed(shape.rows, shape.experts, shape.per_token);
  Projection projection{.shape = shape, .routing = routed.routing, .input_by_choice = shape.finish == Finish::kStore};
  const size_t inner = shape.inner;
  const size_t matrix = shape.columns * inner;
  const testing::Tensor input(projection.input_rows() * inner, 1);
  const testing::Tensor weights(shape.experts * matrix, 2, 1 / std::sqrt(shape.inner));
  testing::Fp8Buffer fp8_weights(shape.experts * shape.columns, inner);
  const testing::Fp8Buffer fp8_input(projection.input_rows(), inner);
  projection.input = input.device.data();
  projection.weights = weights.device.data();
  if (shape.fp8) projection.fp8_weights = fp8_weights.fill(weights.host);

  std::vector<float> expected;
  for (int choice = 0; const auto [expert, share] : routed.expected()) {
    const auto row = std::span(input.host).subspan(projection.input_row_of(choice++) * inner, inner);
    std::vector<float> products = (shape.fp8 ? reference::fp8_matmul : reference::matmul)(
        reference::to_floats(row), std::span(weights.host).subspan(expert * matrix, matrix), shape.inner);
    if (shape.finish == Finish::kSwiGlu) products = reference::apply_gate(products, shape.columns / 2);
    expected.insert(expected.end(), products.begin(), products.end());
  }

  const DeviceBuffer<Bf16> gate_up(shape.output_rows() * shape.columns);
  const Projector projector({nullptr, gate_up.data(), {fp8_input.values.data(), fp8_input.scales.data()}});
  const std::vector<Method> methods = projector.candidates(shape);
  ASSERT_FALSE(methods.empty());
  DeviceBuffer<Bf16> output;
  for (const Method& method : methods) {
    output = to_device(std::vector<Bf16>(expected.size(), testing::kBf16Nan));
    projection.output = output.data();
    projector.run(projection, method, routed.stream);
    EXPECT_LT(testing::relative_error(to_host(output), expected), 3e-3) << format_method(method);
  }
  Tuner tuner(projector, routed.stream);
  EXPECT_TRUE(tuner.time_if_right_us({&projection, 1}, methods.front()));
}

TEST_F(ExpertsTest, GroupedProductsWithRaggedEdgesAndExpertsOfNoneToManyTiles) {
  for (const bool fp8 : {false, true}) {
    if (fp8 && current_gpu().compute_capability != 90) GTEST_SKIP() << "FP8 needs compute capability 9.0";
    for (const Finish finish : {Finish::kSwiGlu, Finish::kStore}) {
      check_grouped({144, 4112, finish, 1, fp8, 0, 40, 8});
      check_grouped({272, 48, finish, 301, fp8, 0, 5, 2});
    }
  }
}

}  // namespace
}  // namespace stoker::cuda
