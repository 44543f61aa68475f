#include "worker/model/quantization_config.h"

#include <algorithm>
#include <initializer_list>
#include <limits>

#include "base/format.h"

namespace stoker {
namespace {

constexpr std::string_view kOnlyFp8 = "quantised weights are supported only in FP8 (e4m3)";

void require(const JsonNode& node, std::initializer_list<std::string_view> allowed,
             std::string_view reason = kOnlyFp8) {
  if (!node || std::ranges::count(allowed, node.text()) == 0) node.refuse(reason);
}

void check_blocks(const JsonNode& sides) {
  for (const JsonNode& side : sides.elements_if_any()) {
    if (side.integer(0, std::numeric_limits<int>::max()) != kScaleBlock) {
      sides.refuse(formatted("only blocks of {} by {} are supported", kScaleBlock, kScaleBlock));
    }
  }
}

void check_compressed_tensors(const JsonNode& quantization) {
  require(quantization["format"], {"float-quantized", "naive-quantized"});
  if (const JsonNode sparse = quantization["sparsity_config"]["format"]) {
    require(sparse, {"dense"}, "weights that are stored sparsely are not supported");
  }
  if (const JsonNode transforms = quantization["transform_config"]; transforms && !transforms.members().empty()) {
    transforms.refuse("transformed weights are not supported");
  }
  for (const auto& [name, group] : quantization["config_groups"].members()) {
    const JsonNode weights = group["weights"];
    if (!weights) continue;
    require(weights["type"], {"float"});
    if (weights["num_bits"].integer(1, 64) != 8) weights["num_bits"].refuse(kOnlyFp8);
    require(weights["strategy"], {"tensor", "channel", "block"},
            "only scales by tensor, channel or block are supported");
    check_blocks(weights["block_structure"]);
  }
}

}  // namespace

bool declares_fp8_files(const JsonNode& quantization) {
  if (!quantization) return false;
  const JsonNode method = quantization["quant_method"];
  require(method, {"fp8", "fbgemm_fp8", "compressed-tensors"});
  if (method.text() == "compressed-tensors") check_compressed_tensors(quantization);
  check_blocks(quantization["weight_block_size"]);
  return true;
}

}  // namespace stoker
