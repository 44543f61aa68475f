#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "base/error.h"
#include "base/units.h"
#include "kernels/cpu/quantize.h"
#include "worker/model/config.h"
#include "worker/model/quantized_tensor.h"
#include "worker/model/weights.h"

namespace stoker {
namespace {

JsonNode object(const std::string& members) { return JsonNode::parse("{" + members + "}", "config.json"); }

Architecture architecture_with(const std::string& members) {
  return parse_architecture(object(R"("vocab_size": 11, "hidden_size": 12, "intermediate_size": 7,
                                      "num_hidden_layers": 2, "num_attention_heads": 2, )" +
                                   members));
}

TEST(Config, MissingKeysTakeTheFamilysDefaults) {
  const Architecture llama = architecture_with(R"("model_type": "llama", "head_dim": null)");
  EXPECT_EQ(llama.kv_heads, 2);
  EXPECT_EQ(llama.head_dim, 6);
  EXPECT_EQ(llama.max_positions, 2048);
  EXPECT_FLOAT_EQ(llama.norm_epsilon, 1e-6F);
  EXPECT_FLOAT_EQ(llama.ropes.at(0).frequencies.at(1), std::pow(10000.0F, -1.0F / 3));
  EXPECT_FALSE(llama.tied_embeddings);
  EXPECT_EQ(architecture_with(R"("model_type": "qwen3")").head_dim, 128);
}

TEST(Config, BothSpellingsOfLlama3ScalingKeepBlendAndSlowTheFrequencies) {
  const std::string scaling = R"("factor": 8, "low_freq_factor": 1, "high_freq_factor": 4.0,
                                 "original_max_position_embeddings": 100})";
  for (const char* spelling : {R"("rope_theta": 1000, "rope_scaling": {"rope_type": "llama3", )",
                               R"("rope_theta": 1000, "rope_scaling": {"type": "llama3", )",
                               R"("rope_parameters": {"rope_theta": 1e3, "rope_type": "llama3", )"}) {
    const Architecture architecture = architecture_with(R"("model_type": "llama", )" + (spelling + scaling));
    EXPECT_FLOAT_EQ(architecture.ropes.at(0).frequencies.at(0), 1);
    EXPECT_NEAR(architecture.ropes.at(0).frequencies.at(1), 0.0297535, 1e-7);
    EXPECT_NEAR(architecture.ropes.at(0).frequencies.at(2), 0.01 / 8, 1e-9);
  }
}

TEST(Config, AMissingWindowAndANullOneDiffer) {
  const std::string mistral = R"("model_type": "mistral", "num_key_value_heads": 1)";
  EXPECT_EQ(architecture_with(mistral).window, 4096);
  EXPECT_EQ(architecture_with(mistral).sliding_layers, (std::set{0, 1}));
  EXPECT_TRUE(architecture_with(mistral + R"(, "sliding_window": null)").sliding_layers.empty());
}

TEST(Config, QwenNamesAWindowThatItMayNotUse) {
  const std::string qwen =
      R"("model_type": "qwen2", "sliding_window": 64, "max_window_layers": 1, "use_sliding_window": )";
  EXPECT_TRUE(architecture_with(qwen + "false").sliding_layers.empty());
  EXPECT_EQ(architecture_with(qwen + "true").sliding_layers, std::set{1});
}

TEST(Config, YarnLengthensTheContextButNeverShortensIt) {
  const std::string yarn = R"("model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4,
      "original_max_position_embeddings": 100}, "max_position_embeddings": )";
  EXPECT_EQ(architecture_with(yarn + "120").max_positions, 400);
  EXPECT_EQ(architecture_with(yarn + "500").max_positions, 500);
}

TEST(GenerationDefaults, EndTokensComeFromBothFilesOnceEach) {
  const JsonNode config = object(R"("eos_token_id": 7)");
  EXPECT_EQ(parse_generation_defaults(object(""), config, 10).eos_tokens, std::vector{7});
  EXPECT_EQ(parse_generation_defaults(object(R"("eos_token_id": [2, 7, 10, -1])"), config, 10).eos_tokens,
            (std::vector{2, 7}));
}

TEST(GenerationDefaults, OnlyWhatTheFileGivesIsSet) {
  const GenerationDefaults given = parse_generation_defaults(
      object(R"("do_sample": true, "temperature": 0.5, "top_k": 20, "top_p": null, "repetition_penalty": 1.25)"),
      object(""), 10);
  EXPECT_EQ(given.temperature, 0.5F);
  EXPECT_EQ(given.top_k, 20);
  EXPECT_EQ(given.repetition_penalty, 1.25F);
  EXPECT_FALSE(given.top_p || given.min_p);
  EXPECT_EQ(parse_generation_defaults(object(R"("do_sample": false, "temperature": 0.5)"), object(""), 10).temperature,
            0.0F);
}

template <typename Value>
UniqueFd safetensors_file(const std::string& entries, const std::vector<Value>& values) {
  const std::string header = "{" + entries + "}";
  const uint64_t header_bytes = header.size();
  UniqueFd file = make_memfd("weights", 0);
  write_all(file.get(), {reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes}, "the file");
  write_all(file.get(), header, "the file");
  write_all(file.get(), {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)}, "the file");
  return file;
}

TEST(Safetensors, EveryHalfPrecisionValueBecomesTheNearestBf16) {
  std::vector<uint16_t> halves(65536);
  std::iota(halves.begin(), halves.end(), 0);
  const SafetensorsFile file(
      safetensors_file(R"("all": {"dtype": "F16", "shape": [65536], "data_offsets": [0, 131072]})", halves), "halves");
  std::vector<Bf16> values(halves.size());
  file.read_as_bf16(file.tensors().at(0), 1, std::as_writable_bytes(std::span(values).subspan(1)));
  for (const int half : halves) {
    const int exponent = half >> 10 & 31;
    const auto fraction = static_cast<float>(half & 1023);
    float size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    if (exponent == 31) size = INFINITY;
    if (exponent == 31 && fraction > 0) {
      ASSERT_TRUE(std::isnan(to_float(values[half])));
    } else {
      ASSERT_EQ(values[half].bits, to_bf16(half >= 0x8000 ? -size : size).bits) << half;
    }
  }
}

// Puts a tensor's values where the region should have them.
void place(const WeightTensor& tensor, const std::vector<float>& values, std::byte* region) {
  std::vector<Bf16> rounded(values.size());
  std::ranges::transform(values, rounded.begin(), to_bf16);
  if (!tensor.scales) std::memcpy(region + tensor.offset, rounded.data(), tensor.bytes);
  for (int64_t row = 0, width = tensor.shape.back(); tensor.scales && row < tensor.shape.front(); ++row) {
    reinterpret_cast<float*>(region + *tensor.scales)[row] = cpu::quantize_row(
        std::span(rounded).subspan(row * width, width), reinterpret_cast<Fp8*>(region + tensor.offset) + row * width);
  }
}

class Weights : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Fp8, Weights, testing::Bool());

TEST_P(Weights, AnyPieceOfTheRegionHasItsTensorsValuesAndZerosBetween) {
  Model model{.architecture = architecture_with(R"("model_type": "qwen2", "num_key_value_heads": 1)")};
  model.architecture.fp8 = GetParam();
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
  const WeightLayout layout(model.architecture);
  std::vector<Bf16> region(layout.total_bytes / sizeof(Bf16));
  std::vector<UniqueFd> files;
  for (const WeightTensor& tensor : layout.tensors) {
    std::vector<float> values(tensor.bytes / (tensor.scales ? sizeof(Fp8) : sizeof(Bf16)));
    for (float& value : values) value = static_cast<float>(random());
    place(tensor, values, reinterpret_cast<std::byte*>(region.data()));
    const std::string columns = tensor.shape.size() == 2 ? formatted(", {}", tensor.shape[1]) : "";
    files.push_back(safetensors_file(formatted(R"("{}": {{"dtype": "F32", "shape": [{}{}], "data_offsets": [0, {}]}})",
                                               tensor.name, tensor.shape[0], columns, sizeof(float) * values.size()),
                                     values));
    model.weight_files.emplace_back(formatted("/proc/self/fd/{}", files.back().get()));
  }

  FillFunction fill;
  for (int trial = 0; trial < 500; ++trial) {
    if (trial % 10 < 2) fill = open_weights(model);  // a new one has seen no row, and so knows no scale
    const size_t first = trial == 0 ? 0 : random() % region.size();
    std::vector<Bf16> piece(trial == 0 ? region.size() : 1 + random() % std::min<size_t>(300, region.size() - first),
                            Bf16{0xffff});
    fill(first * sizeof(Bf16), std::as_writable_bytes(std::span(piece)));
    ASSERT_EQ(std::memcmp(piece.data(), &region[first], piece.size() * sizeof(Bf16)), 0)
        << piece.size() << " values from " << first;
  }
}

// Scales of a matrix of 130 by 260: their shape, and how many rows and columns share one.
struct ScaleLayout {
  std::string shape;
  int rows = 0;
  int columns = 0;
};

TEST(StoredTensor, AnyRunOfAnFp8MatrixIsItsValuesTimesTheirScales) {
  constexpr int kRows = 130;
  constexpr int kWidth = 260;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must repeat
  std::vector<Fp8> values(kRows * kWidth);
  for (Fp8& value : values) value.bits = random() & 0xfe;
  const SafetensorsFile matrix(
      safetensors_file(R"("w": {"dtype": "F8_E4M3", "shape": [130, 260], "data_offsets": [0, 33800]})", values),
      "matrix");

  for (const ScaleLayout& layout : {ScaleLayout{"", kRows, kWidth},
                                    {"1", kRows, kWidth},
                                    {"130", 1, kWidth},
                                    {"130, 1", 1, kWidth},
                                    {"2, 3", 128, 128}}) {
    SCOPED_TRACE(layout.shape);
    const size_t in_row = divide_up(kWidth, layout.columns);
    std::vector<float> scales(divide_up(kRows, layout.rows) * in_row);
    for (float& scale : scales) scale = 1e-3F * static_cast<float>(1 + random() % 1000);
    const SafetensorsFile file(
        safetensors_file(formatted(R"("s": {{"dtype": "F32", "shape": [{}], "data_offsets": [0, {}]}})", layout.shape,
                                   sizeof(float) * scales.size()),
                         scales),
        "scales");
    const StoredTensor tensor({&matrix, &matrix.tensors().front()}, {&file, &file.tensors().front()});
    for (int trial = 0; trial < 40; ++trial) {
      size_t index = trial == 0 ? 0 : random() % values.size();
      std::vector<Bf16> numbers(
          std::min<size_t>(trial == 0 ? values.size() : 1 + random() % 900, values.size() - index));
      tensor.read_as_bf16(index, std::as_writable_bytes(std::span(numbers)));
      for (const Bf16 number : numbers) {
        const float scale = scales[index / kWidth / layout.rows * in_row + index % kWidth / layout.columns];
        ASSERT_EQ(number.bits, to_bf16(widen_fp8(values[index++]) * scale).bits) << index;
      }
    }
    if (in_row > 1) continue;

    // Held as FP8, it keeps the file's very values and scales.
    const QuantizedTensor held(tensor);
    std::vector<Fp8> held_values(values.size() - 6);
    held.read_values(6, std::as_writable_bytes(std::span(held_values)));
    EXPECT_EQ(std::memcmp(held_values.data(), &values[6], held_values.size()), 0);
    float last_scale = 0;
    held.read_scales((kRows - 1) * sizeof(float), std::as_writable_bytes(std::span(&last_scale, 1)));
    EXPECT_EQ(last_scale, scales.back());
  }
}

}  // namespace
}  // namespace stoker
