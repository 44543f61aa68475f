#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/common/bf16.h"
#include "kernels/common/layer_kinds.h"

// The kernels before and after the products of a mixture of experts. Each call enqueues its work.

namespace stoker::cuda {

// Which experts a step's rows go to, in device memory. Row r's j-th expert is the step's *choice* r * per_token + j.
struct Routing {
  int experts = 0;
  int per_token = 0;
  bool normalized = false;
  int max_rows = 0;
  float* logits = nullptr;  // [rows][logits_stride], from the router
  int logits_stride = 0;
  ExpertShare* choices = nullptr;  // [rows][per_token]
  int32_t* counts = nullptr;       // [experts]: how many choices name each; zero but between route() and add_experts()
  int32_t* members = nullptr;      // [experts][max_rows]: those choices, in any order
};

// Makes the counts zero, for memory that has been used otherwise.
void reset(const Routing& routing, cudaStream_t stream);

// Chooses each row's experts as kernels/reference/layers.h defines. They are in range even if a logit is NaN.
void route(const Routing& routing, int rows, cudaStream_t stream);

// Adds to each row of `sums` its shares of its choices' rows of `outputs`, in a fixed order.
void add_experts(const Routing& routing, const Bf16* outputs, int rows, int width, Bf16* sums, cudaStream_t stream);

}  // namespace stoker::cuda
