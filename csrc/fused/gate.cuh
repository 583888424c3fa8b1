// SwiGLU's arithmetic, for every kernel that computes it.
#pragma once

namespace fp8lora {

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

__device__ __forceinline__ float gated(float gate, float up) { return gate * sigmoid(gate) * up; }

}  // namespace fp8lora
