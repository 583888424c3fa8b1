// From an FP8 cache back to bf16. A scale is a power of two, so nothing is rounded on the way.
#pragma once

#include "../hopper/tile.cuh"

namespace fp8lora::attention {

// What undoes `tiny_pair`. Times a scale of 256 or more it would overflow.
constexpr float kRestore = 0x1p120f;

// Eight values, each times all the `factors`. Those include `kRestore`.
template <class... Factors>
__device__ __forceinline__ uint4 widened(uint2 bytes, Factors... factors) {
  auto pair = [&](uint32_t word, uint32_t selector) {
    __nv_bfloat162 value = tiny_pair(word, selector);
    ((value = __hmul2_rn(value, __float2bfloat162_rn(factors))), ...);
    return reinterpret_cast<const uint32_t&>(value);
  };
  return {pair(bytes.x, 0x9180), pair(bytes.x, 0xb3a2), pair(bytes.y, 0x9180),
          pair(bytes.y, 0xb3a2)};
}

}  // namespace fp8lora::attention
