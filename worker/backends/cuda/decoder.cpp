#include "worker/backends/cuda/decoder.h"

#include <optional>
#include <vector>

#include "base/log.h"
#include "base/units.h"
#include "kernels/cuda/gemm/tuner.h"

namespace stoker::cuda {
namespace {

using enum Projections::Part;

}  // namespace

Decoder::Decoder(const Architecture& architecture, const BackendMemory& memory, const Activations& activations)
    : architecture_(architecture),
      projections_(architecture, memory, activations),
      activations_(activations),
      frequencies_(to_device(architecture.rope_frequencies)),
      attention_({architecture.kv_layout(), reinterpret_cast<const Bf16*>(memory.kv), memory.max_pages},
                 architecture.heads),
      projector_(projections_.scratch()) {}

std::string Decoder::tune(std::string_view saved, const BackendLimits& limits, const StepArrays& padding,
                          cudaStream_t stream) {
  const Instant start = Clock::now();
  tuning_ = usable_tuning(saved, current_tuning_key());
  std::optional<Tuner> tuner;
  int measured = 0;
  for (const std::vector<Projection>& samples : projections_.all(limits, padding.slots)) {
    const ProjectionShape shape = samples.front().shape;
    const auto known = tuning_.methods.find(shape);
    if (known == tuning_.methods.end() || !projector_.supports(shape, known->second)) {
      if (!tuner) tuner.emplace(projector_, stream);
      tuning_.methods[shape] = tuner->fastest(samples, projector_.candidates(shape));
      ++measured;
    }
    run(samples.front(), stream);
  }
  if (measured > 0) log_info("tuned {} projections in {}", measured, format_duration(Clock::now() - start));
  return format_tuning(tuning_);
}

void Decoder::forward(const StepShape& shape, const StepArrays& arrays, const int32_t* sampled,
                      cudaStream_t stream) const {
  embed({.rows = shape.rows,
         .tokens = arrays.tokens,
         .sampled = sampled,
         .table = projections_.embedding(),
         .width = architecture_.hidden,
         .output = activations_.hidden,
         .positions = arrays.positions,
         .frequencies = frequencies_.data(),
         .frequency_count = architecture_.head_dim / 2,
         .rotations = activations_.rotations},
        stream);
  const attention::KeySplit split = attention_.split_keys(shape.prefill_sizes, activations_.split_workspace);
  for (int layer = 0; layer < architecture_.layers; ++layer) {
    run(projections_.get(kQkv, layer, shape.rows, arrays.slots), stream);
    attend(layer, shape, arrays, split, stream);
    for (const auto part : {kOut, kGateUp, kDown}) run(projections_.get(part, layer, shape.rows, arrays.slots), stream);
  }
}

void Decoder::project_logits(const int32_t* rows, int count, cudaStream_t stream) const {
  Projection logits = projections_.get(kLogits, 0, count, nullptr);
  if (rows != nullptr) {
    gather_rows(activations_.hidden, rows, count, architecture_.hidden, activations_.selected, stream);
    logits.input = activations_.selected;
  }
  run(logits, stream);
}

void Decoder::run(const Projection& projection, cudaStream_t stream) const {
  ProjectionShape bucket = projection.shape;
  bucket.rows = row_bucket(bucket.rows);
  projector_.run(projection, tuning_.methods.at(bucket), stream);
}

void Decoder::attend(int layer, const StepShape& shape, const StepArrays& arrays, const attention::KeySplit& split,
                     cudaStream_t stream) const {
  // The sequences from `first` on, where each one before has one row.
  const auto batch = [&](int64_t first, int sequences) {
    return AttentionBatch{.sequences = sequences,
                          .queries = activations_.qkv + first * architecture_.qkv_size(),
                          .query_stride = architecture_.qkv_size(),
                          .output = activations_.attended + first * architecture_.q_size(),
                          .kv_lengths = arrays.kv_lengths + first,
                          .page_table = arrays.page_table + first * arrays.page_table_stride,
                          .page_table_stride = arrays.page_table_stride};
  };
  if (shape.decodes > 0) attention_.decode(batch(0, shape.decodes), layer, stream);
  if (shape.prefills > 0) {
    attention_.prefill(batch(shape.decodes, shape.prefills), arrays.query_starts, shape.rows - shape.decodes, layer,
                       stream, split);
  }
}

}  // namespace stoker::cuda
