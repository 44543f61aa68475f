#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "worker/model/config.h"
#include "worker/model/weights.h"

// The input serves as both config.json and generation_config.json. What is accepted must have a sound layout.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace stoker;
  try {
    const JsonNode config = JsonNode::parse({reinterpret_cast<const char*>(data), size}, "input");
    const Architecture architecture = parse_architecture(config);
    for (const Rope& rope : architecture.ropes) {
      const auto finite = [](float number) { return std::isfinite(number); };
      if (!finite(rope.scale) || !std::ranges::all_of(rope.frequencies, finite)) std::abort();
    }
    constexpr size_t kMostExperts = 4096;  // naming the tensors of more takes seconds
    if (architecture.experts.layers.size() * architecture.experts.count > kMostExperts) return 0;
    const WeightLayout layout(architecture);
    uint64_t end = 0;
    for (const WeightTensor& tensor : layout.tensors) {
      if (tensor.offset < end) std::abort();
      end = tensor.offset + tensor.bytes;
    }
    if (end > layout.total_bytes) std::abort();
    parse_generation_defaults(config, config, architecture.vocab);
  } catch (const Error&) {
    return 0;
  }
  return 0;
}
