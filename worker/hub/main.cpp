// stoker-model MODEL BASE_FOLDER
//
// Finds or downloads a model, checks its configuration and weights, and describes it in one JSON object. It is a
// program of its own so that neither the supervisor nor a snapshot holds libcurl.

#include <cstdio>
#include <exception>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "worker/hub/cache.h"
#include "worker/model/files.h"
#include "worker/model/weights.h"

namespace stoker {
namespace {

fs::path find_folder(const std::string& model, const fs::path& base) {
  if (model.empty()) fail_input("the model's name is empty; give a folder or a hub name");
  const fs::path path = expand_path(model, fs::absolute(base));
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (fs::is_directory(status)) return path.has_filename() ? path : path.parent_path();
  if (fs::exists(status)) fail_input("{} is a file; give the folder that holds {}", path.string(), kConfigFile);
  if (hub::is_model_name(model)) return hub::cached_model(model);
  fail_input("cannot open the folder {}: {}; a model is a folder or a hub name of the form OWNER/NAME", path.string(),
             error.message());
}

Json describe(const Model& model) {
  open_weights(model);
  Json files = Json::array();
  for (const fs::path& file : model_files(model)) {
    open_model_file(file);
    files.push_back(file.string());
  }
  Architecture quantized = model.architecture;
  quantized.fp8 = quantized.fp8_kv = true;
  return {{"folder", model.folder.string()},
          {"files", std::move(files)},
          {"weights_bytes", WeightLayout(model.architecture).total_bytes},
          {"weights_bytes_fp8", WeightLayout(quantized).total_bytes},
          {"page_bytes", model.architecture.kv_layout().page_bytes()},
          {"page_bytes_fp8", quantized.kv_layout().page_bytes()},
          {"page_tokens", KvLayout::kPageTokens},
          {"max_context", model.architecture.max_positions}};
}

}  // namespace
}  // namespace stoker

int main(int argc, char** argv) {
  using namespace stoker;
  try {
    if (argc != 3) fail_input("usage: stoker-model MODEL BASE_FOLDER");
    std::puts(to_text(describe(read_model(find_folder(argv[1], argv[2])))).c_str());
    return 0;
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    const bool bad_input = error != nullptr && error->kind() == Error::Kind::kBadInput;
    std::puts(to_text({{"error", one_line(failure.what())}, {"bad_input", bad_input}}).c_str());
    return 1;
  }
}
