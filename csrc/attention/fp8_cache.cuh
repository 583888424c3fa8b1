// From an FP8 cache back to bf16. A scale is a power of two, so nothing is rounded on the way.
#pragma once

#include "../hopper/tile.cuh"

namespace fp8lora::attention {

__device__ __forceinline__ uint4 widened(uint2 bytes, float scale) {
  const __nv_bfloat162 restore = __float2bfloat162_rn(0x1p120f);
  const __nv_bfloat162 scales = __float2bfloat162_rn(scale);
  // One product would overflow from a scale of 256 on.
  auto pair = [&](uint32_t word, uint32_t selector) {
    const __nv_bfloat162 value = __hmul2_rn(__hmul2_rn(tiny_pair(word, selector), restore), scales);
    return reinterpret_cast<const uint32_t&>(value);
  };
  return {pair(bytes.x, 0x9180), pair(bytes.x, 0xb3a2), pair(bytes.y, 0x9180),
          pair(bytes.y, 0xb3a2)};
}

}  // namespace fp8lora::attention
