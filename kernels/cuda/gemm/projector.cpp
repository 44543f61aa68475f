#include "kernels/cuda/gemm/projector.h"

#include <algorithm>

#include "base/units.h"
#include "kernels/cuda/gemm/grouped_gemm.h"
#include "kernels/cuda/gemm/large_gemm.h"
#include "kernels/cuda/gemm/medium_gemm.h"
#include "kernels/cuda/gemm/skinny_gemm.h"

namespace stoker::cuda {
namespace {

template <typename Variant>
void run_fused(void (*gemm)(const Projection&, Variant, cudaStream_t), const Projection& projection, Variant variant,
               cudaStream_t stream) {
  // A head's norm needs the whole head, which several blocks compute.
  const bool fuses_rope = projection.rope.q_norm.weights == nullptr && !std::is_same_v<Variant, LargeVariant>;
  if (projection.shape.finish != Finish::kRope || fuses_rope) {
    gemm(projection, variant, stream);
    return;
  }
  Projection product = projection;
  product.shape = gemm_of(projection.shape);
  gemm(product, variant, stream);
  rope_and_store(static_cast<Bf16*>(projection.output), projection.shape.rows, projection.rope, stream);
}

}  // namespace

std::vector<Method> Projector::candidates(const ProjectionShape& shape) const {
  if (shape.experts > 0) {
    const std::vector<GroupedVariant> grouped = grouped_variants();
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
    return shape.experts > 0 && std::ranges::count(grouped_variants(), *variant) > 0;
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
  if (const auto* variant = std::get_if<SkinnyVariant>(&method)) {
    run_fused(skinny_gemm, skinny_prepares_input(projection) ? projection : quantized(projection, stream), *variant,
              stream);
  } else if (const auto* medium = std::get_if<MediumVariant>(&method)) {
    run_fused(medium_gemm, quantized(projection, stream), *medium, stream);
  } else if (const auto* large = std::get_if<LargeVariant>(&method)) {
    run_fused(large_gemm, normed(quantized(projection, stream), stream), *large, stream);
  } else if (const auto* grouped = std::get_if<GroupedVariant>(&method)) {
    grouped_gemm(normed(quantized(projection, stream), stream), *grouped, stream);
  } else {
    run_library(normed(quantized(projection, stream), stream), std::get<LtAlgorithm>(method), stream);
  }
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
            scratch_.quantized, projection.activation},
           stream);
  Projection rest = projection;
  rest.norm = {};
  rest.fp8_input = {scratch_.quantized.values, scratch_.quantized.scales};
  return rest;
}

Projection Projector::normed(const Projection& projection, cudaStream_t stream) const {
  if (projection.norm.weights == nullptr) return projection;
  rms_norm(projection.input, projection.input_rows(), projection.shape.inner, projection.norm, scratch_.normed, stream);
  Projection rest = projection;
  rest.norm = {};
  rest.input = scratch_.normed;
  return rest;
}

void Projector::run_library(const Projection& projection, const LtAlgorithm& algorithm, cudaStream_t stream) const {
  const auto [columns, inner, finish, rows, fp8, sms, experts, per_token] = projection.shape;
  Projection product = bare_product(projection);
  // The library's FP8 kernels are held to alignments that its check is not known to test.
  if (fp8) product.shape.rows = std::min<int>(round_up(rows, 16), row_bucket(rows));
  if (!library_.supports(product.shape, algorithm)) product.shape.rows = row_bucket(rows);
  auto* output = static_cast<Bf16*>(projection.output);
  const bool adds_afterwards = finish == Finish::kAdd && scales_afterwards(projection.shape);
  if (adds_afterwards) product.output = scratch_.normed;
  library_.multiply(product, algorithm, stream);

  if (scales_afterwards(projection.shape)) {
    apply_scales({static_cast<Bf16*>(product.output), rows, columns, projection.fp8_input.scales,
                  projection.fp8_weights.scales, adds_afterwards ? output : nullptr},
                 stream);
  }
  if (finish == Finish::kSwiGlu) apply_gate(scratch_.gate_up, rows, columns / 2, Activation::kSilu, output, stream);
  if (finish == Finish::kRope) rope_and_store(output, rows, projection.rope, stream);
}

}  // namespace stoker::cuda
