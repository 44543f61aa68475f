#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/file.h"
#include "worker/model/architecture.h"

namespace stoker {

// What the model's makers suggest, from generation_config.json. A value that the file does not give is empty.
struct GenerationDefaults {
  std::vector<int32_t> eos_tokens;  // those of config.json too; all are inside the vocabulary
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<int32_t> top_k;
  std::optional<float> repetition_penalty;
};

// A Hugging Face model folder, as its JSON files and the headers of its weights describe it. It holds no descriptor.
struct Model {
  fs::path folder;
  Architecture architecture;
  GenerationDefaults generation;
  std::vector<fs::path> weight_files;  // safetensors; worker/model/weights.h reads them
};

// Throws a bad-input Error that names the file and the cause if the model is malformed or not supported.
// `fp8` and `fp8_kv` go into its architecture.
Model read_model(const fs::path& folder, bool fp8 = false, bool fp8_kv = false);

// Every file of the folder that the engine reads: configuration, weights, tokenizer and chat template.
std::vector<fs::path> model_files(const Model& model);

}  // namespace stoker
