#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "kernels/cuda/gemm/large_gemm.h"
#include "kernels/cuda/gemm/medium_gemm.h"
#include "kernels/cuda/gemm/projector.h"
#include "kernels/cuda/gemm/skinny_gemm.h"
#include "kernels/cuda/gemm/tuning.h"
#include "kernels/reference/layers.h"
#include "tests/kernels/cuda/tensors.h"

namespace stoker::cuda {

// A projection of seeded values, and its products by the reference.
struct Problem {
  static constexpr float kEpsilon = 1e-2F;  // large enough to matter

  Problem(const ProjectionShape& of_shape, bool normed, bool gated = false)
      : shape(of_shape),
        room(row_bucket(shape.rows)),
        input(room * shape.inner * (gated ? 2 : 1), 1, normed ? 0.2F : 1),
        norm(shape.inner, 2),
        weights(shape.columns * shape.inner, 3, 1 / std::sqrt(shape.inner)),
        before(2 * room * output_stride(shape), 4),
        normed_input(room * std::max(shape.inner, shape.columns)),
        gate_up(room * shape.columns),
        fp8_input(room, shape.inner),
        fp8_weights(shape.columns, shape.inner),
        projector(
            {normed_input.data(), gate_up.data(), {fp8_input.values.data(), fp8_input.scales.data()}, parts.data()}),
        projection{.shape = shape,
                   .input = input.device.data(),
                   .norm = normed ? RmsNorm{norm.device.data(), kEpsilon} : RmsNorm{},
                   .weights = weights.device.data(),
                   .output = before.device.data(),
                   .gated = gated} {
    if (shape.fp8) {
      for (testing::Tensor* tensor : {&input, &weights}) vary_rows(*tensor, shape.inner);
      projection.fp8_weights = fp8_weights.fill(weights.host);
      projection.weights = nullptr;
    }
    std::vector<float> values =
        reference::to_floats(std::span(input.host).first(shape.rows * input.host.size() / room));
    if (gated) values = reference::apply_gate(values, shape.inner);
    if (normed) values = reference::rms_norm(values, norm.host, kEpsilon);
    products = (shape.fp8 ? reference::fp8_matmul : reference::matmul)(values, weights.host, shape.inner);
  }

  // So that a scale that is taken from the wrong row shows.
  static void vary_rows(testing::Tensor& tensor, size_t width) {
    for (size_t i = 0; Bf16& value : tensor.host)
      value = to_bf16(to_float(value) * (0.5F + 0.25F * static_cast<float>(i++ / width % 7)));
    copy_and_wait(tensor.device.data(), tensor.host.data(), tensor.device.bytes());
  }

  // The skinny GEMM at its least and greatest depth, our other GEMMs' candidates, and the library's first choice for
  // the bucket. In FP8, all.
  std::vector<Method> methods() const {
    ProjectionShape bucket = shape;
    bucket.rows = static_cast<int>(room);
    std::vector<Method> all = projector.candidates(bucket);
    const size_t skinny = skinny_variants(bucket).size();
    const size_t ours = skinny + medium_variants(bucket).size() + large_variants(bucket).size();
    const bool has_room = current_gpu().max_shared_bytes > 160 * 1024;
    EXPECT_TRUE(shape.rows > kMaxSkinnyRows ? skinny == 0 : skinny > 0 || !has_room);
    EXPECT_GT(all.size(), ours) << "cuBLASLt has nothing for " << shape_name(shape) << ", " << room << " rows";
    if (shape.fp8) return all;
    all.resize(std::min(all.size(), ours + 1));
    if (skinny > 2) all.erase(all.begin() + 1, all.begin() + static_cast<ptrdiff_t>(skinny) - 1);
    return all;
  }

  // The first `width` values of each row.
  std::vector<float> cropped(const std::vector<float>& values, int width) const {
    std::vector<float> result;
    for (int row = 0; row < shape.rows; ++row) {
      const auto start = values.begin() + row * output_stride(shape);
      result.insert(result.end(), start, start + width);
    }
    return result;
  }

  // What Finish::kAdd gives.
  std::vector<float> sums() const {
    std::vector<float> expected = cropped(reference::to_floats(before.host), shape.columns);
    for (size_t i = 0; i < expected.size(); ++i) expected[i] += products[i];
    return expected;
  }

  std::vector<float> run(const Method& method, int width) const {
    copy_and_wait(projection.output, before.host.data(), before.device.bytes());
    projector.run(projection, method, stream);
    if (shape.finish != Finish::kStoreFloat) return cropped(reference::to_floats(to_host(before.device)), width);
    return cropped(to_host(static_cast<float*>(projection.output), room * output_stride(shape)), width);
  }

  void expect(const std::vector<float>& expected, double tolerance) const { expect(expected, tolerance, methods()); }

  void expect(const std::vector<float>& expected, double tolerance, const std::vector<Method>& of_methods) const {
    for (const Method& method : of_methods) {
      EXPECT_LT(testing::relative_error(run(method, static_cast<int>(expected.size()) / shape.rows), expected),
                tolerance)
          << shape_name(shape) << ", " << shape.rows << " rows, " << format_method(method);
    }
  }

  ProjectionShape shape;
  size_t room;
  testing::Tensor input;
  testing::Tensor norm;
  testing::Tensor weights;
  testing::Tensor before;  // what the output holds
  DeviceBuffer<Bf16> normed_input;
  DeviceBuffer<Bf16> gate_up;
  DeviceBuffer<Bf16> parts{kLargePartValues};
  testing::Fp8Buffer fp8_input;
  testing::Fp8Buffer fp8_weights;
  Stream stream;
  Projector projector;
  Projection projection;
  std::vector<float> products;
};

}  // namespace stoker::cuda
