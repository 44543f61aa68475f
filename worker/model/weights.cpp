#include "worker/model/weights.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>

#include "base/error.h"
#include "base/text.h"
#include "kernels/common/bf16.h"
#include "worker/model/files.h"
#include "worker/model/forward_pass.h"
#include "worker/model/quantized_tensor.h"

namespace stoker {
namespace {

using Sources = std::map<std::string, FileTensor>;

std::vector<SafetensorsFile> open_files(const Model& model) {
  std::vector<SafetensorsFile> files;
  files.reserve(model.weight_files.size());
  for (const fs::path& path : model.weight_files) files.emplace_back(open_model_file(path), path.string());
  return files;
}

// A model that also reads images has its language model under a prefix.
std::string name_in_language_model(const std::string& name) {
  constexpr std::string_view kPrefix = "language_model.";
  const size_t at = name.starts_with("model.") ? std::strlen("model.") : 0;
  return name.compare(at, kPrefix.size(), kPrefix) == 0 ? std::string(name).erase(at, kPrefix.size()) : name;
}

Sources index_tensors(const std::vector<SafetensorsFile>& files) {
  Sources sources;
  for (const SafetensorsFile& file : files) {
    for (const SafetensorsFile::Tensor& tensor : file.tensors()) {
      const auto [known, added] = sources.try_emplace(name_in_language_model(tensor.name), FileTensor{&file, &tensor});
      if (!added) fail_input("{} and {} both hold {}", known->second.file->path(), file.path(), one_line(tensor.name));
    }
  }
  return sources;
}

// Takes the tensor `name`, or else `other`.
Sources::node_type take_either(Sources& sources, const std::string& name, const std::string& other,
                               const Model& model) {
  auto found = sources.extract(sources.contains(name) ? name : other);
  if (!found) fail_input("the weights in {} lack the tensor {}", model.folder.string(), name);
  return found;
}

StoredTensor take(Sources& sources, const WeightTensor& wanted, const Model& model) {
  // Of two tied tensors, a file may keep either.
  const bool tied = wanted.name == kEmbeddingTensor && model.architecture.tied_embeddings;
  const auto found = take_either(sources, wanted.name, tied ? kLmHeadTensor : wanted.name, model);
  const FileTensor values = found.mapped();
  const bool scaled =
      values.tensor->type == SafetensorsFile::Type::kFp8 && model.architecture.fp8_files && wanted.shape.size() == 2;
  if (!scaled) values.require_floats();
  if (values.tensor->shape != wanted.shape) {
    values.refuse_shape(formatted("{} implies {}", kConfigFile, shape_text(wanted.shape)));
  }
  if (!scaled) return StoredTensor(values);
  // Under either name, the scale is what the values are multiplied by.
  return {values, take_either(sources, found.key() + "_scale", found.key() + "_scale_inv", model).mapped()};
}

// A layer's tensor that nothing reads means that the files hold another model than config.json describes.
void refuse_unused(const Sources& unused) {
  // The scales here are for rounding activations and the KV cache to FP8, which we scale by token or do not round.
  constexpr std::array kNeedless{".inv_freq", ".input_scale", ".activation_scale", ".output_scale",
                                 ".kv_scale", ".k_scale",     ".v_scale",          ".q_scale"};
  for (const auto& [name, source] : unused) {
    const bool affects_answer = name.starts_with("model.layers.") || name.starts_with("lm_head.");
    if (affects_answer && std::ranges::none_of(kNeedless, [&](const char* end) { return name.ends_with(end); })) {
      fail_input("{} holds {}, for which the architecture in {} has no place", source.file->path(), one_line(name),
                 kConfigFile);
    }
  }
}

void add_one(std::span<std::byte> bf16_values) {
  for (size_t at = 0; at < bf16_values.size(); at += sizeof(Bf16)) {
    Bf16 value;
    std::memcpy(&value.bits, &bf16_values[at], sizeof value);
    value = to_bf16(1 + to_float(value));
    std::memcpy(&bf16_values[at], &value, sizeof value);
  }
}

class WeightReader {
 public:
  explicit WeightReader(const Model& model) : files_(open_files(model)) {
    Sources sources = index_tensors(files_);
    const WeightLayout layout(model.architecture);
    for (const WeightTensor& wanted : layout.tensors) {
      add(wanted, take(sources, wanted, model), wanted.is_norm && model.architecture.norms_lack_one);
    }
    refuse_unused(sources);
    std::ranges::sort(pieces_, {}, &Piece::begin);
  }

  void fill(uint64_t offset, std::span<std::byte> into) const {
    const uint64_t end = offset + into.size();
    uint64_t done = offset;
    const auto advance_to = [&](uint64_t next) {
      const std::span<std::byte> part = into.subspan(done - offset, next - done);
      done = next;
      return part;
    };
    auto piece = std::ranges::upper_bound(pieces_, offset, {}, &Piece::end);
    for (; piece != pieces_.end() && piece->begin < end; ++piece) {
      std::ranges::fill(advance_to(std::max(done, piece->begin)), std::byte{});
      const uint64_t within = done - piece->begin;
      piece->fill(within, advance_to(std::min(end, piece->end)));
    }
    std::ranges::fill(advance_to(end), std::byte{});
  }

 private:
  struct Piece {
    uint64_t begin = 0;  // in the region
    uint64_t end = 0;
    FillFunction fill;  // its offsets count from `begin`
  };

  void add(const WeightTensor& wanted, const StoredTensor& source, bool lacks_one) {
    const uint64_t end = wanted.offset + wanted.bytes;
    if (!wanted.scales) {
      pieces_.push_back({wanted.offset, end, [source, lacks_one](uint64_t offset, std::span<std::byte> into) {
                           source.read_as_bf16(offset / sizeof(Bf16), into);
                           if (lacks_one) add_one(into);
                         }});
      return;
    }
    const auto tensor = std::make_shared<const QuantizedTensor>(source);
    pieces_.push_back({wanted.offset, end, std::bind_front(&QuantizedTensor::read_values, tensor)});
    pieces_.push_back({*wanted.scales, *wanted.scales + sizeof(float) * wanted.shape.front(),
                       std::bind_front(&QuantizedTensor::read_scales, tensor)});
  }

  std::vector<SafetensorsFile> files_;
  std::vector<Piece> pieces_;
};

}  // namespace

bool has_both_tables(const Model& model) {
  const std::vector<SafetensorsFile> files = open_files(model);
  const Sources sources = index_tensors(files);
  return sources.contains(kEmbeddingTensor) && sources.contains(kLmHeadTensor);
}

FillFunction open_weights(const Model& model) {
  return [reader = std::make_shared<const WeightReader>(model)](uint64_t offset, std::span<std::byte> into) {
    reader->fill(offset, into);
  };
}

}  // namespace stoker
