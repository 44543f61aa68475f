#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "kernels/cuda/gemm/large_gemm.h"
#include "kernels/cuda/gemm/medium_gemm.h"
#include "kernels/cuda/gemm/projector.h"
#include "kernels/cuda/gemm/tuner.h"
#include "kernels/reference/layers.h"
#include "tests/kernels/cuda/problem.h"
#include "tests/kernels/cuda/tensors.h"
#include "tests/kernels/kv_cache.h"

namespace stoker::cuda {
namespace {

using testing::Fp8Buffer;
using testing::kBf16Nan;
using testing::relative_error;
using testing::Tensor;

constexpr double kBf16Error = 6e-3;  // a rounding to bf16 gives 1.7e-3, and the longest chain has three
// A few activations may round to another FP8 value than the reference's. Not rounding them at all would give 2.6e-2.
constexpr double kFp8Error = 1.3e-2;
constexpr double kFp8CacheError = 3.3e-2;  // against values that were not rounded; cutting bits off would give 5e-2

class ProjectionTest : public testing::GpuTest, public ::testing::WithParamInterface<int> {
 protected:
  int rows() const { return GetParam(); }
};

INSTANTIATE_TEST_SUITE_P(Rows, ProjectionTest, ::testing::Values(1, 3, 13, 37), ::testing::PrintToStringParamName());

TEST_P(ProjectionTest, OddColumnsInSeveralTilesAsFloat) {
  const Problem problem({4501, 72, Finish::kStoreFloat, rows()}, false);
  problem.expect(problem.products, 1e-5);
}

TEST_P(ProjectionTest, FewerColumnsThanSmsWithNorm) {
  const Problem problem({40, 896, Finish::kStore, rows()}, true);
  problem.expect(problem.products, kBf16Error);
}

TEST_P(ProjectionTest, AddsOverMoreStepsThanStages) {
  const Problem problem({136, 3592, Finish::kAdd, rows()}, false);
  problem.expect(problem.sums(), kBf16Error);
}

TEST_P(ProjectionTest, InputsAsWideAsALoneRowMayBeAndWider) {
  for (const auto& [inner, normed] : {std::pair{8192, true}, {8200, true}, {16384, false}, {16392, false}}) {
    const Problem problem({40, inner, Finish::kStore, rows()}, normed);
    problem.expect(problem.products, kBf16Error);
  }
}

TEST_P(ProjectionTest, SwiGlu) {
  const Problem problem({2 * 1240, 576, Finish::kSwiGlu, rows()}, true);
  problem.expect(reference::apply_gate(problem.products, 1240), kBf16Error);
}

// The rotations that embed() gives for consecutive positions.
DeviceBuffer<float2> rotations_from(int position, int rows, const std::vector<float>& frequencies) {
  std::vector<int32_t> positions(rows);
  for (int32_t& each : positions) each = position++;
  const auto tokens = to_device(std::vector<int32_t>(rows));
  const auto device_positions = to_device(positions);
  const auto device_frequencies = to_device(frequencies);
  DeviceBuffer<float2> rotations(rows * frequencies.size());
  const Stream stream;
  embed({.rows = rows,
         .tokens = tokens.data(),
         .positions = device_positions.data(),
         .frequency_count = static_cast<int>(frequencies.size()),
         .ropes = {{{device_frequencies.data(), 1, rotations.data()}}}},
        stream);
  stream.wait();
  return rotations;
}

void check_rope_over(int inner, int rows, int head_dim, bool with_bias, bool with_norms, bool fp8, bool fp8_kv) {
  SCOPED_TRACE(inner);
  constexpr int kHeads = 3;
  constexpr int kPosition = 2000 * KvLayout::kPageTokens - 2;  // large angles, and rows on several pages
  const KvLayout layout{.layers = 2, .kv_heads = 2, .head_dim = head_dim, .fp8 = fp8_kv};
  Problem problem({(kHeads + 2 * layout.kv_heads) * head_dim, inner, Finish::kRope, rows, fp8}, true);
  const double tolerance = fp8 ? kFp8Error : kBf16Error;
  const Tensor bias(problem.shape.columns, 5);
  const Tensor q_norm(head_dim, 6);
  const Tensor k_norm(head_dim, 7);
  std::vector<float> frequencies(head_dim / 2);
  for (int i = 0; i < head_dim / 2; ++i) frequencies[i] = std::pow(1e4F, -2.0F * i / head_dim);
  const int page_count = 2 + rows / KvLayout::kPageTokens;
  std::vector<int32_t> pages(1999 + page_count);
  std::iota(pages.rbegin(), pages.rbegin() + page_count, 0);

  reference::RopeParams params{.heads = kHeads, .frequencies = frequencies, .norm_epsilon = Problem::kEpsilon};
  if (with_bias) params.bias = bias.host;
  if (with_norms) params.q_norm = q_norm.host;
  if (with_norms) params.k_norm = k_norm.host;
  const std::vector<std::byte> empty_cache(page_count * layout.page_bytes());
  std::vector<Bf16> expected_cache(page_count * layout.page_elements());
  const std::vector<float> queries =
      reference::rope_and_store(problem.products, kPosition, params, {layout, 1, pages}, expected_cache);

  std::vector<int32_t> slots;
  for (int at = kPosition; at < kPosition + rows; ++at) slots.push_back(kv_slot(pages[at / KvLayout::kPageTokens], at));
  const auto real_slots = to_device(slots);
  const auto no_slots = to_device(std::vector<int32_t>(rows, kNoSlot));
  const auto rotations = rotations_from(kPosition, rows, frequencies);
  for (const Method& method : problem.methods()) {
    const auto cache = to_device(empty_cache);
    problem.projection.rope = {.heads = kHeads,
                               .layout = layout,
                               .layer = 1,
                               .cache = cache.data(),
                               .slots = no_slots.data(),
                               .rotations = rotations.data(),
                               .bias = with_bias ? bias.device.data() : nullptr,
                               .q_norm = {with_norms ? q_norm.device.data() : nullptr, Problem::kEpsilon},
                               .k_norm = {with_norms ? k_norm.device.data() : nullptr, Problem::kEpsilon}};
    problem.run(method, 0);
    EXPECT_TRUE(to_host(cache) == empty_cache) << "a padding row wrote KV";
    problem.projection.rope.slots = real_slots.data();
    EXPECT_LT(relative_error(problem.run(method, kHeads * head_dim), queries), tolerance) << format_method(method);
    EXPECT_LT(relative_error(testing::from_cache(to_host(cache), layout), expected_cache),
              fp8_kv ? kFp8CacheError : tolerance)
        << format_method(method);
  }
}

// Over an inner size with a ragged end, and one that the medium GEMM takes too.
void check_rope(int rows, int head_dim, bool with_bias, bool with_norms, bool fp8 = false) {
  for (const int inner : {fp8 ? 1040 : 136, fp8 ? 1152 : 192}) {
    for (const bool fp8_kv : {false, true}) check_rope_over(inner, rows, head_dim, with_bias, with_norms, fp8, fp8_kv);
  }
}

TEST_P(ProjectionTest, RopeOfLlama) { check_rope(rows(), 128, false, false); }
TEST_P(ProjectionTest, RopeOfLargeHeads) { check_rope(rows(), 256, false, false); }
TEST_P(ProjectionTest, RopeWithBias) { check_rope(rows(), 64, true, false); }
TEST_P(ProjectionTest, RopeWithHeadNorms) { check_rope(rows(), 128, false, true); }

class Fp8Test : public ProjectionTest {
 protected:
  void SetUp() override {
    ProjectionTest::SetUp();
    if (!IsSkipped() && current_gpu().compute_capability != 90) GTEST_SKIP() << "FP8 needs compute capability 9.0";
  }
};

INSTANTIATE_TEST_SUITE_P(Rows, Fp8Test, ::testing::Values(1, 3, 13, 37, 66), ::testing::PrintToStringParamName());

TEST_P(Fp8Test, QuantizesToTheBitsOfTheCpu) {
  constexpr int kWidth = 4112;  // more than one pass of a block
  Tensor input(rows() * kWidth, 1);
  Problem::vary_rows(input, kWidth);
  Fp8Buffer expected(rows(), kWidth);
  expected.fill(input.host);
  const Fp8Buffer actual(rows(), kWidth);
  const Stream stream;
  quantize({input.device.data(), rows(), kWidth, {}, false, {actual.values.data(), actual.scales.data()}}, stream);
  EXPECT_EQ(to_host(actual.scales), to_host(expected.scales));
  EXPECT_TRUE(std::ranges::equal(to_host(actual.values), to_host(expected.values), {}, &Fp8::bits, &Fp8::bits));
}

TEST_P(Fp8Test, StoresInSeveralTiles) {
  const Problem problem({4496, 144, Finish::kStore, rows(), true}, false);
  problem.expect(problem.products, kBf16Error);
}

TEST_P(Fp8Test, StoresAfterANorm) {
  const Problem problem({48, 1792, Finish::kStore, rows(), true}, true);
  problem.expect(problem.products, kFp8Error);
}

TEST_P(Fp8Test, AddsAfterSwiGluOverMoreStepsThanStages) {
  const Problem problem({144, 7184, Finish::kAdd, rows(), true}, false, true);
  problem.expect(problem.sums(), kFp8Error);
}

TEST_P(Fp8Test, SwiGluAfterANorm) {
  const Problem problem({2 * 1200, 4112, Finish::kSwiGlu, rows(), true}, true);
  problem.expect(reference::apply_gate(problem.products, 1200), 2 * kFp8Error);
}

TEST_P(Fp8Test, AddsInputsAsWideAsALoneRowMayBeAndWider) {
  for (const int inner : {16384, 16400}) {
    const Problem problem({144, inner, Finish::kAdd, rows(), true}, false);
    problem.expect(problem.sums(), kBf16Error);
  }
}

TEST_P(Fp8Test, AddsWhereTheLibraryAppliesTheScales) {
  const Problem problem({144, 272, Finish::kAdd, 448 + rows(), true}, false);
  ASSERT_FALSE(scales_afterwards(problem.shape));
  problem.expect(problem.sums(), kBf16Error);
}

TEST_P(Fp8Test, RopeWithBias) { check_rope(rows(), 64, true, false, true); }
TEST_P(Fp8Test, RopeWithHeadNorms) { check_rope(rows(), 128, false, true, true); }

TEST_P(Fp8Test, TheTunerAcceptsEveryCandidate) {
  for (const bool gated : {false, true}) {
    const Problem problem({256, 14336, Finish::kAdd, row_bucket(rows()), true}, false, gated);
    Tuner tuner(problem.projector, problem.stream);
    for (const Method& method : problem.methods()) {
      EXPECT_TRUE(tuner.time_if_right_us({&problem.projection, 1}, method)) << format_method(method);
    }
  }
}

class MediumTest : public ProjectionTest {
 protected:
  void SetUp() override {
    ProjectionTest::SetUp();
    if (!IsSkipped() && !medium_supports({32, 64, Finish::kStore, 1}, {32, 1})) {
      GTEST_SKIP() << "this GPU or build has no medium GEMM";
    }
  }

  // Every width and every size of cluster. Of 13 units, most leave the last cluster short.
  static constexpr int kColumns = 13 * 32;
  static std::vector<Method> variants() {
    return {MediumVariant{32, 1},  MediumVariant{32, 8},  MediumVariant{64, 7},
            MediumVariant{96, 6},  MediumVariant{128, 5}, MediumVariant{160, 4},
            MediumVariant{192, 3}, MediumVariant{224, 2}, MediumVariant{256, 1}};
  }
};

INSTANTIATE_TEST_SUITE_P(Rows, MediumTest, ::testing::Values(9, 64, 65, 128), ::testing::PrintToStringParamName());

TEST_P(MediumTest, AsFloatOverMoreStepsThanStages) {
  const Problem problem({kColumns, 31 * 64, Finish::kStoreFloat, rows()}, false);
  problem.expect(problem.products, 1e-5, variants());
}

TEST_P(MediumTest, AddsOverFewerStepsThanStages) {
  const Problem problem({kColumns, 9 * 64, Finish::kAdd, rows()}, false);
  problem.expect(problem.sums(), kBf16Error, variants());
}

TEST_P(MediumTest, SwiGluAfterANorm) {
  const Problem problem({kColumns, 17 * 64, Finish::kSwiGlu, rows()}, true);
  problem.expect(reference::apply_gate(problem.products, kColumns / 2), kBf16Error, variants());
}

TEST_P(MediumTest, AddsInFp8) {
  const Problem problem({kColumns, 17 * 128, Finish::kAdd, rows(), true}, false);
  problem.expect(problem.sums(), kBf16Error, variants());
}

TEST_P(MediumTest, Rope) { check_rope(rows(), 128, true, false); }

TEST_P(MediumTest, TheTunerIsOfferedEverySizeOfClusterThatFillsTheSms) {
  const std::vector<MediumVariant> offered = medium_variants({4096, 4096, Finish::kAdd, rows()});
  EXPECT_GE(offered.size(), 3);
  for (const auto [columns, splits] : offered) {
    const int blocks = (4096 + columns - 1) / columns * splits;
    EXPECT_LE(blocks, current_gpu().sm_count);
    EXPECT_GT(blocks, current_gpu().sm_count / 2);
  }
}

TEST_P(MediumTest, RefusesWhatItCannotRun) {
  const ProjectionShape shape{kColumns, 256, Finish::kStore, rows()};
  EXPECT_TRUE(medium_supports(shape, {64, 4}));
  for (const MediumVariant variant : {MediumVariant{0, 1}, {-32, 1}, {48, 1}, {288, 1}, {64, 0}, {64, 5}}) {
    EXPECT_FALSE(medium_supports(shape, variant)) << format_method(variant);
  }
  for (const ProjectionShape& other : {ProjectionShape{kColumns + 16, 256, Finish::kStore, rows()},
                                       {kColumns, 264, Finish::kStore, rows()},
                                       {kColumns, 256, Finish::kStore, 128 + rows()}}) {
    EXPECT_TRUE(medium_variants(other).empty()) << shape_name(other);
  }
}

class LargeTest : public ProjectionTest {
 protected:
  void SetUp() override {
    ProjectionTest::SetUp();
    if (!IsSkipped() && variants().empty()) GTEST_SKIP() << "this GPU or build has no large GEMM";
  }

  static std::vector<Method> variants() {
    const std::vector<LargeVariant> all = large_variants({256, 256, Finish::kStore, 256});
    return {all.begin(), all.end()};
  }
};

// A second block with one row, a second tile whose second block has none, and a second band.
INSTANTIATE_TEST_SUITE_P(Rows, LargeTest, ::testing::Values(129, 300, 2400), ::testing::PrintToStringParamName());

TEST_P(LargeTest, StoresMoreTilesThanClustersOverFewerStepsThanStages) {
  for (const bool fp8 : {false, true}) {
    const Problem problem({rows() > 2048 ? 2064 : 17424, 80, Finish::kStore, rows(), fp8}, false);
    problem.expect(problem.products, kBf16Error, variants());
  }
}

TEST_P(LargeTest, AddsOverMoreStepsThanStages) {
  for (const bool fp8 : {false, true}) {
    const Problem problem({272, 1040, Finish::kAdd, rows(), fp8}, false);
    problem.expect(problem.sums(), kBf16Error, variants());
  }
}

TEST_P(LargeTest, SwiGluAfterANorm) {
  for (const bool fp8 : {false, true}) {
    const Problem problem({2 * 280, 400, Finish::kSwiGlu, rows(), fp8}, true);
    problem.expect(reference::apply_gate(problem.products, 280), fp8 ? 2 * kFp8Error : kBf16Error, variants());
  }
}

TEST_P(LargeTest, RopeInFp8) { check_rope(std::min(rows(), 300), 64, true, false, true); }

TEST_P(LargeTest, SplitsTheStepsUnequallyWhereTilesAreFew) {
  for (const bool fp8 : {false, true}) {
    for (const Finish finish : {Finish::kStore, Finish::kAdd}) {
      const Problem problem({272, 2192, finish, std::min(rows(), 1100), fp8}, false);
      const std::vector<LargeVariant> all = large_variants(problem.shape);
      EXPECT_GT(all.back().splits, 1);
      problem.expect(finish == Finish::kAdd ? problem.sums() : problem.products, kBf16Error, {all.begin(), all.end()});
    }
  }
}

TEST_P(LargeTest, TheTunerAcceptsLongSumsInFp8) {
  const Problem problem({16, 14336, Finish::kAdd, row_bucket(std::min(rows(), 512)), true}, false);
  Tuner tuner(problem.projector, problem.stream);
  for (const LargeVariant method : large_variants(problem.shape)) {
    EXPECT_TRUE(tuner.time_if_right_us({&problem.projection, 1}, method)) << format_method(method);
  }
}

TEST_P(LargeTest, RefusesWhatItCannotRun) {
  const Problem problem({256, 64, Finish::kStore, rows()}, false);
  EXPECT_FALSE(problem.projector.supports(problem.shape, LargeVariant{160}));
  EXPECT_FALSE(problem.projector.supports(problem.shape, LargeVariant{128, 2}));
  for (const ProjectionShape& other : {ProjectionShape{260, 64, Finish::kStore, rows()},
                                       {264, 64, Finish::kSwiGlu, rows()},
                                       {256, 64, Finish::kStoreFloat, rows()},
                                       {256, 64, Finish::kStore, 128}}) {
    EXPECT_TRUE(large_variants(other).empty()) << shape_name(other);
  }
}

// With more tiles than clusters, and enough steps, a tile is written while the next one is multiplied.
class LargeOverlapTest : public LargeTest {};
INSTANTIATE_TEST_SUITE_P(Rows, LargeOverlapTest, ::testing::Values(129), ::testing::PrintToStringParamName());

TEST_P(LargeOverlapTest, EveryFinish) {
  constexpr int kColumns = 17440;
  for (const bool fp8 : {false, true}) {
    const auto shape = [&](Finish finish) { return ProjectionShape{kColumns, fp8 ? 912 : 456, finish, rows(), fp8}; };
    const Problem stored(shape(Finish::kStore), false);
    stored.expect(stored.products, kBf16Error, variants());
    const Problem added(shape(Finish::kAdd), false);
    added.expect(added.sums(), kBf16Error, variants());
    const Problem gated(shape(Finish::kSwiGlu), false);
    gated.expect(reference::apply_gate(gated.products, kColumns / 2), fp8 ? 2 * kFp8Error : kBf16Error, variants());
  }
}

// The input lacks some parts with scales, as the projection before may leave it. The widest does not fit the registers.
TEST_P(ProjectionTest, AddsAnAddendToItsInputFirst) {
  for (const auto& [inner, count, fp8] :
       {std::tuple{1152, 1, false}, {1152, 3, true}, {16400, 4, false}, {16400, 2, true}}) {
    if (fp8 && current_gpu().compute_capability != 90) continue;
    Problem problem({64, inner, Finish::kStore, rows(), fp8}, true);
    const Tensor parts(count * rows() * inner, 8, 0.1F);
    const std::vector<float> row_scales = reference::to_floats(testing::random_bf16(rows(), 9));
    const std::vector<float> column_scales = reference::to_floats(testing::random_bf16(inner, 10));
    const auto scales = std::pair(to_device(row_scales), to_device(column_scales));
    problem.projection.addend = {parts.device.data(), count, scales.first.data(), scales.second.data()};

    std::vector<float> sums = reference::to_floats(std::span(problem.input.host).first(rows() * inner));
    for (size_t i = 0; i < parts.host.size(); ++i) {
      sums[i % sums.size()] += to_float(parts.host[i]) * row_scales[i / inner % rows()] * column_scales[i % inner];
    }
    const std::vector<float> normed =
        reference::rms_norm(reference::to_floats(reference::to_bf16s(sums)), problem.norm.host, Problem::kEpsilon);
    const std::vector<float> expected =
        (fp8 ? reference::fp8_matmul : reference::matmul)(normed, problem.weights.host, inner);
    for (const Method& method : problem.methods()) {
      copy_and_wait(problem.input.device.data(), problem.input.host.data(), problem.input.device.bytes());
      problem.expect(expected, fp8 ? kFp8Error : kBf16Error, {method});
      EXPECT_LT(relative_error(to_host(problem.input.device.data(), sums.size()), sums), kBf16Error);
    }
  }
}

using RowCopyTest = testing::GpuTest;

TEST_F(RowCopyTest, EmbedsFedTokensAndGathers) {
  constexpr int kWidth = 2056;
  const Tensor table(10 * kWidth, 1);
  const auto tokens = to_device(std::vector<int32_t>{9, fed_token(1), 0, fed_token(0)});
  const auto sampled = to_device(std::vector<int32_t>{4, 7});
  const auto indices = to_device(std::vector<int32_t>{3, 1, 0, 2});
  const auto embedded = to_device(std::vector<Bf16>(4 * kWidth, kBf16Nan));
  const auto gathered = to_device(std::vector<Bf16>(4 * kWidth, kBf16Nan));
  const Stream stream;
  embed({4, tokens.data(), sampled.data(), table.device.data(), kWidth, embedded.data()}, stream);
  gather_rows(embedded.data(), indices.data(), 4, kWidth, gathered.data(), stream);

  std::vector<Bf16> expected;
  for (const int token : {4, 7, 9, 0}) {
    expected.insert(expected.end(), table.host.begin() + token * kWidth, table.host.begin() + (token + 1) * kWidth);
  }
  EXPECT_EQ(relative_error(to_host(gathered), expected), 0);
}

}  // namespace
}  // namespace stoker::cuda
