#pragma once

#include <cstdint>

// The ways in which layers differ that kernels must know of, on every back end.

namespace stoker {

// The function of an MLP's gate. Each is x * sigmoid(sigmoid_argument(x)).
enum class Activation : uint8_t { kSilu, kGeluTanh };

template <typename Number>
constexpr Number sigmoid_argument(Activation activation, Number x) {
  return activation == Activation::kSilu ? x : x * (1.5957691216F + 0.0713548163F * x * x);
}

// With a window of N, a token attends to itself and the N - 1 tokens before it. This one is as long as any context.
inline constexpr int kNoWindow = 1 << 30;

// Of a layer that is a mixture of experts.
inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxExpertsPerToken = 32;

// An expert that a token goes to, and the factor of its output.
struct ExpertShare {
  int32_t expert = 0;
  float share = 0;
};

}  // namespace stoker
