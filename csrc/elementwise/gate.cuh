// A gated MLP's arithmetic, for every kernel that computes it.
#pragma once

#include "../quant/params.h"

namespace fp8lora {

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// The share of `x` that the activation lets through.
__device__ __forceinline__ float opening(Activation f, float x) {
  return sigmoid(x * fmaf(f.cubic * x, x, f.linear));
}

// The activation's derivative, given its `opening`.
__device__ __forceinline__ float slope(Activation f, float x, float open) {
  return open * (1.f + x * (1.f - open) * fmaf(3.f * f.cubic * x, x, f.linear));
}

__device__ __forceinline__ float gated(Activation f, float gate, float up) {
  return gate * opening(f, gate) * up;
}

}  // namespace fp8lora
