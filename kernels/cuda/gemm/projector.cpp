#include "kernels/cuda/gemm/projector.h"

#include <algorithm>

#include "base/units.h"
#include "kernels/cuda/gemm/grouped_gemm.h"
#include "kernels/cuda/gemm/large_gemm.h"
#include "kernels/cuda/gemm/medium_gemm.h"
#include "kernels/cuda/gemm/skinny_gemm.h"

namespace stoker::cuda {
namespace {

Bf16* output_of(const Projection& projection) { return static_cast<Bf16*>(projection.output); }

// Enqueues the finish of a projection whose bare products are in `parts`, unless that is to add them. Those it returns.
Parts finish_or_leave(const Projection& projection, const Parts& parts, cudaStream_t stream) {
  const ProjectionShape& shape = projection.shape;
  if (shape.finish == Finish::kAdd) return parts;
  if (shape.finish == Finish::kRope) {
    rope_and_store(parts, output_of(projection), shape.rows, projection.rope, stream);
  } else if (parts.count > 1 || parts.row_scales != nullptr) {
    Bf16* to = shape.finish == Finish::kSwiGlu ? const_cast<Bf16*>(parts.values) : output_of(projection);
    finish_parts(parts, shape.rows, shape.columns, /*add=*/false, to, stream);
  }
  if (shape.finish == Finish::kSwiGlu) {
    apply_gate(parts.values, shape.rows, shape.columns / 2, Activation::kSilu, output_of(projection), stream);
  }
  return {};
}

template <typename Variant>
void run_fused(void (*gemm)(const Projection&, Variant, cudaStream_t), Projection projection, Variant variant,
               cudaStream_t stream) {
  const ProjectionShape& shape = projection.shape;
  if (projection.addend.count > 0) {
    finish_parts(projection.addend, shape.rows, shape.inner, /*add=*/true, const_cast<Bf16*>(projection.input), stream);
  }
  // A head's norm needs the whole head, which several blocks compute.
  const bool fuses_rope = projection.rope.q_norm.weights == nullptr && !std::is_same_v<Variant, LargeVariant>;
  if (shape.finish != Finish::kRope || fuses_rope) return gemm(projection, variant, stream);
  projection.shape.finish = Finish::kStore;
  gemm(projection, variant, stream);
  rope_and_store({output_of(projection), 1}, output_of(projection), shape.rows, projection.rope, stream);
}

}  // namespace

std::vector<Method> Projector::candidates(const ProjectionShape& shape) const {
  if (shape.experts > 0) {
    const std::vector<GroupedVariant> grouped = grouped_variants(shape);
    return {grouped.begin(), grouped.end()};
  }
  const std::vector<SkinnyVariant> variants = skinny_variants(shape);
  std::vector<Method> methods(variants.begin(), variants.end());
  for (const MediumVariant variant : medium_variants(shape)) methods.emplace_back(variant);
  for (const LargeVariant variant : large_variants(shape)) methods.emplace_back(variant);
  for (const LtAlgorithm& algorithm : library_.suggest(gemm_of(shape))) {
    if (supports(shape, algorithm)) methods.emplace_back(algorithm);
  }
  return methods;
}

std::vector<LtFamily> Projector::families(const ProjectionShape& shape) const {
  return shape.experts > 0 ? std::vector<LtFamily>() : library_.families(gemm_of(shape));
}

bool Projector::supports(const ProjectionShape& shape, const Method& method) const {
  if (const auto* variant = std::get_if<GroupedVariant>(&method)) {
    return shape.experts > 0 && std::ranges::count(grouped_variants(shape), *variant) > 0;
  }
  if (shape.experts > 0) return false;
  if (const auto* variant = std::get_if<SkinnyVariant>(&method)) {
    return std::ranges::count(skinny_variants(shape), *variant) > 0;
  }
  if (const auto* variant = std::get_if<MediumVariant>(&method)) return medium_supports(shape, *variant);
  if (const auto* variant = std::get_if<LargeVariant>(&method)) {
    return std::ranges::count(large_variants(shape), *variant) > 0;
  }
  return library_.supports(gemm_of(shape), std::get<LtAlgorithm>(method));
}

void Projector::run(const Projection& projection, const Method& method, cudaStream_t stream) const {
  const Parts left = start(projection, method, stream);
  if (left.count == 0) return;
  finish_parts(left, projection.shape.rows, projection.shape.columns, /*add=*/true, output_of(projection), stream);
}

Parts Projector::start(const Projection& projection, const Method& method, cudaStream_t stream) const {
  if (const auto* variant = std::get_if<SkinnyVariant>(&method)) {
    run_fused(skinny_gemm, skinny_prepares_input(projection) ? projection : quantized(projection, stream), *variant,
              stream);
  } else if (const auto* medium = std::get_if<MediumVariant>(&method)) {
    run_fused(medium_gemm, quantized(projection, stream), *medium, stream);
  } else if (const auto* large = std::get_if<LargeVariant>(&method)) {
    return start_large(normed(quantized(projection, stream), stream), *large, stream);
  } else if (const auto* grouped = std::get_if<GroupedVariant>(&method)) {
    grouped_gemm(normed(quantized(projection, stream), stream), *grouped, stream);
  } else {
    return start_library(normed(quantized(projection, stream), stream), std::get<LtAlgorithm>(method), stream);
  }
  return {};
}

Projection Projector::bare_product(const Projection& projection) const {
  return {.shape = gemm_of(projection.shape),
          .input = projection.input,
          .weights = projection.weights,
          .output = projection.shape.finish == Finish::kSwiGlu ? scratch_.gate_up : projection.output,
          .fp8_weights = projection.fp8_weights,
          .fp8_input = projection.fp8_input,
          .routing = projection.routing,
          .input_by_choice = projection.input_by_choice};
}

Projection Projector::quantized(const Projection& projection, cudaStream_t stream) const {
  if (!projection.shape.fp8) return projection;
  quantize({projection.input, projection.input_rows(), projection.shape.inner, projection.norm, projection.gated,
            scratch_.quantized, projection.activation, projection.addend},
           stream);
  Projection rest = projection;
  rest.norm = {};
  rest.addend = {};
  rest.fp8_input = {scratch_.quantized.values, scratch_.quantized.scales};
  return rest;
}

Projection Projector::normed(const Projection& projection, cudaStream_t stream) const {
  if (projection.norm.weights == nullptr) return projection;
  rms_norm(projection.input, projection.addend, projection.input_rows(), projection.shape.inner, projection.norm,
           scratch_.normed, stream);
  Projection rest = projection;
  rest.norm = {};
  rest.addend = {};
  rest.input = scratch_.normed;
  return rest;
}

Parts Projector::start_large(const Projection& projection, LargeVariant variant, cudaStream_t stream) const {
  if (variant.splits == 1) {
    run_fused(large_gemm, projection, variant, stream);
    return {};
  }
  Projection product = projection;
  product.shape.finish = Finish::kStore;
  product.output = scratch_.parts;
  large_gemm(product, variant, stream);
  return finish_or_leave(projection, {scratch_.parts, variant.splits}, stream);
}

Parts Projector::start_library(const Projection& projection, const LtAlgorithm& algorithm, cudaStream_t stream) const {
  const ProjectionShape& shape = projection.shape;
  Projection product = bare_product(projection);
  // The library's FP8 kernels are held to alignments that its check is not known to test.
  if (shape.fp8) product.shape.rows = std::min<int>(round_up(shape.rows, 16), row_bucket(shape.rows));
  if (!library_.supports(product.shape, algorithm)) product.shape.rows = row_bucket(shape.rows);
  if (shape.finish == Finish::kAdd && scales_afterwards(shape)) product.output = scratch_.normed;
  library_.multiply(product, algorithm, stream);
  if (product.shape.finish == Finish::kAdd) return {};

  Parts parts{output_of(product), 1};
  if (scales_afterwards(shape)) {
    parts.row_scales = projection.fp8_input.scales;
    parts.column_scales = projection.fp8_weights.scales;
  }
  return finish_or_leave(projection, parts, stream);
}

}  // namespace stoker::cuda
