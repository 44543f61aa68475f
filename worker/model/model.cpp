#include "worker/model/model.h"

#include "base/error.h"
#include "worker/model/config.h"
#include "worker/model/files.h"
#include "worker/model/weights.h"

namespace stoker {
namespace {

bool is_sharded(const fs::path& folder) {
  return !is_present(folder / kWeightsFile) && is_present(folder / kShardIndexFile);
}

std::vector<fs::path> find_weight_files(const fs::path& folder) {
  if (is_present(folder / kWeightsFile)) return {folder / kWeightsFile};
  if (!is_sharded(folder)) {
    fail_input("{} has neither {} nor {}; other weight formats, such as .bin and GGUF, are not supported",
               folder.string(), kWeightsFile, kShardIndexFile);
  }
  std::vector<fs::path> files;
  for (const std::string& name : shard_names(folder / kShardIndexFile)) files.push_back(folder / name);
  return files;
}

}  // namespace

Model read_model(const fs::path& folder, bool fp8, bool fp8_kv) {
  const JsonNode config = read_model_json(folder / kConfigFile);
  const fs::path generation_file = folder / kGenerationConfigFile;
  // Older models keep their generation settings in config.json.
  const JsonNode generation = is_present(generation_file) ? read_model_json(generation_file) : config;

  Model model{.folder = folder, .architecture = parse_architecture(config)};
  model.architecture.fp8 = fp8;
  model.architecture.fp8_kv = fp8_kv;
  model.generation = parse_generation_defaults(generation, config, model.architecture.vocab);
  model.weight_files = find_weight_files(folder);
  // transformers ties them only if they are equal, and finding that out would take reading both at every start.
  if (model.architecture.tied_embeddings && has_both_tables(model)) model.architecture.tied_embeddings = false;
  return model;
}

std::vector<fs::path> model_files(const Model& model) {
  std::vector<fs::path> files{model.folder / kConfigFile, model.folder / kTokenizerFile};
  for (const char* name : kOptionalFiles) {
    if (is_present(model.folder / name)) files.push_back(model.folder / name);
  }
  if (is_sharded(model.folder)) files.push_back(model.folder / kShardIndexFile);
  files.insert(files.end(), model.weight_files.begin(), model.weight_files.end());
  return files;
}

}  // namespace stoker
