#pragma once

#include <cstdint>

#include "kernels/common/bf16.h"
#include "kernels/common/kv_layout.h"
#include "kernels/common/layer_kinds.h"

namespace stoker::cpu {

// output [rows][columns] = input [rows][inner] times the transpose of weights [columns][inner].
struct Product {
  const float* input = nullptr;
  const Bf16* weights = nullptr;
  float* output = nullptr;
  int rows = 0;
  int columns = 0;
  int inner = 0;
  int64_t output_stride = 0;
};

// The query heads of one token that share a KV head.
struct HeadGroup {
  const float* queries = nullptr;  // [heads][head_dim]
  float* output = nullptr;         // likewise
  int heads = 0;
  int head_dim = 0;
  const Bf16* keys = nullptr;  // the KV head's block in page 0
  const Bf16* values = nullptr;
  int64_t page_elements = 0;
  const int32_t* pages = nullptr;
  int first = 0;  // it attends to the tokens from this one on, and below `length`
  int length = 0;
};

// The single-threaded inner loops, for one instruction set. Each output is summed in an order that depends on
// nothing but the length of the sum, so its bits do not depend on how the work was divided.
struct Routines {
  const char* name = nullptr;
  void (*multiply)(const Product& product) = nullptr;
  void (*attend)(const HeadGroup& group) = nullptr;
  void (*rms_norm)(const float* input, const Bf16* weights, int width, float epsilon, float* output) = nullptr;
  void (*apply_gate)(const float* gate, const float* up, int width, Activation activation, float* output) = nullptr;
};

extern const Routines kBaselineRoutines;
#if defined(__x86_64__)
extern const Routines kAvx2Routines;
extern const Routines kAvx512Routines;
#endif

}  // namespace stoker::cpu
