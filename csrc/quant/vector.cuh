// Eight values at a time: the unit in which the elementwise kernels load, convert and store.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <cute/config.hpp>
#include <type_traits>

#include "params.h"

namespace fp8lora {

constexpr int kVector = 8;

// Held as 32-bit words: an array of halves would take a register for each.
template <class T>
struct alignas(16) Vector {
  uint32_t words[kVector * sizeof(T) / 4];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, bf16>) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    } else {
      return __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
    }
  }
};

// {f(0), ..., f(7)} as fp32, or rounded to bf16.
template <class T, class F>
__device__ __forceinline__ Vector<T> generate(F&& f) {
  Vector<T> result;
  CUTE_UNROLL
  for (int i = 0; i < kVector; i += 2) {
    const float first = f(i), second = f(i + 1);
    if constexpr (std::is_same_v<T, bf16>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result.words[i / 2]) : "f"(second), "f"(first));
    } else {
      result.words[i] = __float_as_uint(first);
      result.words[i + 1] = __float_as_uint(second);
    }
  }
  return result;
}

template <class T>
__device__ __forceinline__ Vector<T> load(const T* from) {
  Vector<T> result;
  CUTE_UNROLL
  for (int i = 0; i < sizeof(result) / 16; ++i) {
    reinterpret_cast<uint4*>(result.words)[i] = reinterpret_cast<const uint4*>(from)[i];
  }
  return result;
}

template <class T>
__device__ __forceinline__ void store(T* to, const Vector<T>& vector) {
  CUTE_UNROLL
  for (int i = 0; i < sizeof(vector) / 16; ++i) {
    reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(vector.words)[i];
  }
}

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

// Unlike fmaxf, this does not hide a NaN.
struct Max {
  __device__ float operator()(float a, float b) const {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
  }
};

// Over each aligned run of `lanes` threads. The whole warp must call it.
template <class Op>
__device__ __forceinline__ float reduce_lanes(float value, int lanes, Op op) {
  CUTE_UNROLL
  for (int offset = 16; offset > 0; offset /= 2) {
    if (offset < lanes) value = op(value, __shfl_xor_sync(~0u, value, offset));
  }
  return value;
}

// Over the thread block. Each call in a kernel needs a `slot` of its own, which saves a barrier.
template <int slot, class Op>
__device__ __forceinline__ float reduce_block(float value, Op op) {
  __shared__ float warps[32];
  value = reduce_lanes(value, 32, op);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[0];
  CUTE_NO_UNROLL
  for (int warp = 1; warp < blockDim.x / 32; ++warp) value = op(value, warps[warp]);
  return value;
}

template <class T>
__device__ __forceinline__ float abs_max(const Vector<T>& vector, float amax = 0.f) {
  CUTE_UNROLL
  for (int i = 0; i < kVector; ++i) amax = Max()(amax, fabsf(vector[i]));
  return amax;
}

__device__ __forceinline__ float abs_max(const Vector<bf16>& vector, float amax = 0.f) {
  uint32_t pair = vector.words[0];
  CUTE_UNROLL
  for (int i = 1; i < kVector / 2; ++i) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(vector.words[i]));
  }
  const Vector<bf16> largest{{pair}};
  return Max()(Max()(amax, fabsf(largest[0])), fabsf(largest[1]));
}

__device__ __forceinline__ float scale_for(float amax, float bound = INFINITY) {
  return Max()((amax > bound && amax < INFINITY ? bound : amax) / 448.f, FLT_MIN);
}

// Divides by one scale many times. A reciprocal alone would break ties differently from the
// reference; one Newton step makes the quotient the correctly rounded one.
class Quantizer {
 public:
  __device__ explicit Quantizer(float scale) : scale_(scale), reciprocal_(1.f / scale) {}

  // The whole warp must call it.
  __device__ __forceinline__ Quantizer of_lane(int lane) const {
    Quantizer other = *this;
    other.scale_ = __shfl_sync(~0u, scale_, lane);
    other.reciprocal_ = __shfl_sync(~0u, reciprocal_, lane);
    return other;
  }

  template <class T>
  __device__ __forceinline__ void write(uint8_t* to, const Vector<T>& vector) const {
    uint32_t pairs[kVector / 2];
    CUTE_UNROLL
    for (int i = 0; i < kVector / 2; ++i) {
      const float2 quotients = {divide(vector[2 * i]), divide(vector[2 * i + 1])};
      pairs[i] = __nv_cvt_float2_to_fp8x2(quotients, __NV_SATFINITE, __NV_E4M3);
    }
    *reinterpret_cast<uint2*>(to) = {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
  }

 private:
  __device__ __forceinline__ float divide(float x) const {
    const float guess = x * reciprocal_;
    return fmaf(-fmaf(guess, scale_, -x), reciprocal_, guess);
  }

  float scale_, reciprocal_;
};

// Calls `body` with `x` as a pointer to its real type.
template <class Body>
void with_type(const void* x, Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::kBf16:
      return body(static_cast<const bf16*>(x));
    case Dtype::kFp16:
      return body(static_cast<const __half*>(x));
    case Dtype::kFp32:
      return body(static_cast<const float*>(x));
  }
}

template <class Body>
__device__ __forceinline__ void with_type(Floats x, Body&& body) {
  x.is_fp32 ? body(static_cast<float*>(x.data)) : body(static_cast<bf16*>(x.data));
}

}  // namespace fp8lora
