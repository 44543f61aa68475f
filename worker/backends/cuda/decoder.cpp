#include "worker/backends/cuda/decoder.h"

#include <optional>
#include <vector>

#include "base/log.h"
#include "base/units.h"
#include "kernels/cuda/gemm/tuner.h"

namespace stoker::cuda {

// Enqueues the operations of one step.
struct Decoder::Step {
  void operator()(const ProjectQkv& operation) { run(projections.of(operation, rows, arrays.slots)); }

  void operator()(const Attend& operation) {
    // The sequences from `first` on, where each one before has one row.
    const auto batch = [&](int64_t first, int sequences) {
      return AttentionBatch{.sequences = sequences,
                            .queries = activations.qkv + first * model.qkv_size(),
                            .query_stride = model.qkv_size(),
                            .output = activations.attended + first * model.q_size(),
                            .kv_lengths = arrays.kv_lengths + first,
                            .page_table = arrays.page_table + first * arrays.page_table_stride,
                            .page_table_stride = arrays.page_table_stride,
                            .window = operation.window};
    };
    decoder.attention_.decode(batch(0, shape.decodes), operation.layer, stream);
    decoder.attention_.prefill(batch(shape.decodes, shape.prefills), arrays.query_starts, shape.rows - shape.decodes,
                               operation.layer, plan, stream);
    if (operation.layer + 1 < model.layers || !shape.keeps_only_samples()) return;
    rows = shape.samples;
    if (rows == 0) return;
    keep_samples(activations.attended, model.q_size(), activations.qkv);
    keep_samples(activations.hidden, model.hidden, activations.selected);
  }

  // Moves the sampled rows to the front, by way of `room`.
  void keep_samples(Bf16* values, int width, Bf16* room) const {
    gather_rows(values, arrays.sample_rows, rows, width, room, stream);
    check(cudaMemcpyAsync(values, room, sizeof(Bf16) * rows * width, cudaMemcpyDeviceToDevice, stream), "copy rows");
  }

  void operator()(const ProjectGated& operation) {
    const Projection projection = projections.of(operation, rows);
    run(projection);
    // In FP8, an activation that is not fused is part of quantising the next projection's input.
    if (projection.shape.finish == Finish::kStore && !model.fp8) {
      apply_gate(activations.gate_up, rows, model.intermediate, model.activation, activations.activated, stream);
    }
  }

  void operator()(const AddProjection& operation) {
    run(projections.of(operation, rows));
    if (!operation.output_norm) return;
    add_rms_norm(activations.normed, rows, model.hidden, projections.norm(operation.output_norm), activations.hidden,
                 stream);
  }

  void operator()(const MixExperts& operation) {
    const auto [router, gate_up, down] = projections.of(operation, rows);
    run(router);
    route(activations.routing, rows, stream);
    run(gate_up);
    run(down);
    add_experts(activations.routing, activations.of_experts, rows, model.hidden, activations.hidden, stream);
  }

  // Whatever adds to the residual stream is followed by a projection of its norm, or by finish().
  void run(Projection projection) {
    projection.addend = unadded;
    unadded = decoder.projector_.start(projection, decoder.method_for(projection.shape), stream);
  }

  void finish() const {
    if (unadded.count > 0) finish_parts(unadded, rows, model.hidden, /*add=*/true, activations.hidden, stream);
  }

  const Decoder& decoder;
  const StepShape& shape;
  const StepArrays& arrays;
  cudaStream_t stream;
  int rows = shape.rows;  // that are still needed
  const Architecture& model = decoder.architecture_;
  const Projections& projections = decoder.projections_;
  const Activations& activations = decoder.activations_;
  std::vector<PrefillGroup> plan = decoder.attention_.plan_prefill(shape.prefill_sizes, activations.split_workspace);
  Parts unadded{};  // what the residual stream still lacks
};

Decoder::Decoder(const Architecture& architecture, const BackendMemory& memory, const Activations& activations)
    : architecture_(architecture),
      projections_(architecture, memory, activations),
      activations_(activations),
      attention_(
          {architecture.kv_layout(), memory.kv, memory.max_pages, activations.widened, activations.widened_pages},
          architecture.heads),
      projector_(projections_.scratch()) {
  for (const Rope& rope : architecture.ropes) frequencies_.push_back(to_device(rope.frequencies));
}

std::string Decoder::tune(std::string_view saved, const BackendLimits& limits, const StepArrays& padding,
                          cudaStream_t stream) {
  const Instant start = Clock::now();
  tuning_ = usable_tuning(saved, current_tuning_key());
  std::optional<Tuner> tuner;
  int measured = 0;
  for (const auto& [shape, samples] : projections_.all(limits, padding.slots)) {
    const auto known = tuning_.methods.find(shape);
    if (known == tuning_.methods.end() || !projector_.supports(shape, known->second)) {
      if (!tuner) tuner.emplace(projector_, stream);
      tuning_.methods[shape] = tuner->fastest(samples, projector_.candidates(shape));
      ++measured;
    }
    route_at_random(samples.front(), stream);
    projector_.run(samples.front(), method_for(shape), stream);
  }
  if (measured > 0) log_info("tuned {} projections in {}", measured, format_duration(Clock::now() - start));
  return format_tuning(tuning_);
}

void Decoder::forward(const StepShape& shape, const StepArrays& arrays, const int32_t* sampled,
                      cudaStream_t stream) const {
  if (architecture_.experts.count > 0) reset(activations_.routing, stream);
  Embedding embedding{.rows = shape.rows,
                      .tokens = arrays.tokens,
                      .sampled = sampled,
                      .table = projections_.weight(projections_.pass().embedding.values),
                      .width = architecture_.hidden,
                      .output = activations_.hidden,
                      .positions = arrays.positions,
                      .frequency_count = architecture_.head_dim / 2,
                      .scale = architecture_.embedding_scale};
  for (size_t i = 0; i < frequencies_.size(); ++i) {
    embedding.ropes.at(i) = {frequencies_[i].data(), architecture_.ropes[i].scale, activations_.rotations.at(i)};
  }
  embed(embedding, stream);
  Step step{*this, shape, arrays, stream};
  for (const Operation& operation : projections_.pass().operations) {
    if (step.rows > 0) std::visit(step, operation);
  }
  step.finish();
}

void Decoder::project_logits(const int32_t* rows, int count, cudaStream_t stream) const {
  Projection logits = projections_.logits(count);
  if (rows != nullptr) {
    gather_rows(activations_.hidden, rows, count, architecture_.hidden, activations_.selected, stream);
    logits.input = activations_.selected;
  }
  projector_.run(logits, method_for(logits.shape), stream);
}

const Method& Decoder::method_for(ProjectionShape shape) const {
  shape.rows = row_bucket(shape.rows);
  return tuning_.methods.at(shape);
}

}  // namespace stoker::cuda
