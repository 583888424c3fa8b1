// The weight is wgmma's A operand, which may come from registers. That is what lets one stored
// layout serve both directions: on its way there it can be transposed, dequantized, or both.
//
// A warp owns 16 features. With g = lane / 4 and t = lane % 4, a thread's four registers hold
// {row g, row g + 8} x {first, second half of the step's depth}, at position t of each half.
// The backward transposes bytes as 16-bit pairs, which leaves features 2g and 2g + 1 in the
// thread. Rather than sort them, it calls them rows g and g + 8; see `feature_of_row`.
#pragma once

#include "config.cuh"

namespace fp8lora::gemm {

using Fragment = uint32_t[4];

template <class C>
__device__ __forceinline__ int feature_of_row(int row) {
  return threadIdx.x / 32 * 16 + (C::kBackward ? 2 * (row % 8) + row / 8 : row);
}

template <class Instruction>
__device__ __forceinline__ void load_matrices(const uint8_t* row, Fragment& to) {
  Instruction::copy(*reinterpret_cast<const cute::uint128_t*>(row), to[0], to[1], to[2], to[3]);
}

// Unlike __byte_perm, this honours a selector's top bit, which spreads the byte's sign.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The scales of two adjacent bf16 lanes, from two results of `split_in_two`.
struct ScalePair {
  uint32_t high, low;
  __device__ ScalePair(uint32_t first, uint32_t second)
      : high(permute(first, second, 0x5410)), low(permute(first, second, 0x7632)) {}
};

// Two e4m3 bytes of `word`, times their scales, as bf16x2.
template <int first, int second>
__device__ __forceinline__ uint32_t dequantize(uint32_t word, const ScalePair& scale) {
  auto as_pair = [](uint32_t bits) { return reinterpret_cast<const __nv_bfloat162&>(bits); };
  constexpr uint32_t kSignExtend = 0x8080 | first * 0x11 | second * 0x1100;
  // Moved into a bf16's fields, an e4m3 value is 2^-120 times itself, subnormals included.
  const uint32_t tiny = (permute(word, 0, kSignExtend) << 4) & 0x87f087f0;
  const __nv_bfloat162 q = __hmul2_rn(as_pair(tiny), as_pair(0x7b807b80));
  const __nv_bfloat162 value = __hfma2(q, as_pair(scale.high), __hmul2_rn(q, as_pair(scale.low)));
  return reinterpret_cast<const uint32_t&>(value);
}

// 32 bytes of depth from a tile with a row for each feature: the FP8 forward, and the adapter.
template <class C>
__device__ __forceinline__ void load_plain(const uint8_t* tile, int step, Fragment& a) {
  const int lane = threadIdx.x % 32;
  load_matrices<cute::SM75_U32x4_LDSM_N>(
      tile + swizzled<kRowBytes>(feature_of_row<C>(lane % 16), 2 * step + lane / 16), a);
}

__device__ __forceinline__ void load_transposed_fp8(const uint8_t* tile, int step, Fragment& a) {
  // A thread needs four adjacent rows and gets two from each matrix. Threads 2 and 3 of a quad
  // take their pairs in the opposite order, which spreads each matrix over all the banks.
  const int lane = threadIdx.x % 32, receiver = lane % 8 / 2;
  const int row = lane / 16 * 16 + 4 * receiver + 2 * (lane / 8 % 2 ^ receiver / 2) + lane % 2;
  Fragment pairs;
  load_matrices<cute::SM75_U16x8_LDSM_T>(
      tile + 32 * step * kRowBytes + swizzled<kRowBytes>(row, threadIdx.x / 32), pairs);
  const uint32_t even = lane % 4 < 2 ? 0x6420 : 0x2064, odd = even + 0x1111;
  a[0] = permute(pairs[0], pairs[1], even);
  a[1] = permute(pairs[0], pairs[1], odd);
  a[2] = permute(pairs[2], pairs[3], even);
  a[3] = permute(pairs[2], pairs[3], odd);
}

__device__ __forceinline__ void load_transposed_bf16(const uint8_t* tile, const uint32_t* scales,
                                                     int pair, Fragment (&a)[2]) {
  const int lane = threadIdx.x % 32;
  Fragment pairs;
  load_matrices<cute::SM75_U16x8_LDSM_T>(
      tile + 32 * pair * kRowBytes + swizzled<kRowBytes>(lane, threadIdx.x / 32), pairs);
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint2 rows = reinterpret_cast<const uint2*>(scales)[16 * pair + 4 * i + lane % 4];
    const ScalePair scale(rows.x, rows.y);
    a[i / 2][i % 2 * 2] = dequantize<0, 2>(pairs[i], scale);
    a[i / 2][i % 2 * 2 + 1] = dequantize<1, 3>(pairs[i], scale);
  }
}

// ldmatrix would hand a thread four adjacent bytes, where a bf16 fragment wants two and two.
template <class C>
__device__ __forceinline__ void load_plain_bf16(const uint8_t* tile, const uint32_t* scales,
                                                int pair, Fragment (&a)[2]) {
  const int lane = threadIdx.x % 32;
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = feature_of_row<C>(lane / 4 + 8 * half);
    const ScalePair scale(scales[row], scales[row]);
    CUTE_UNROLL
    for (int step = 0; step < 2; ++step) {
      const auto* chunk = reinterpret_cast<const uint16_t*>(
          tile + swizzled<C::kWeightRowBytes>(row, 2 * pair + step));
      a[step][half] = dequantize<0, 1>(chunk[lane % 4], scale);
      a[step][half + 2] = dequantize<0, 1>(chunk[lane % 4 + 4], scale);
    }
  }
}

// The weight's fragments for wgmma steps 2 * pair and 2 * pair + 1 of a stage.
template <class C>
__device__ __forceinline__ void load_weight(const SharedStorage<C>& smem, int stage, int pair,
                                            Fragment (&a)[2]) {
  const uint8_t* tile = smem.stages[stage].weight;
  if constexpr (C::kFp8) {
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if constexpr (C::kBackward) {
        load_transposed_fp8(tile, 2 * pair + i, a[i]);
      } else {
        load_plain<C>(tile, 2 * pair + i, a[i]);
      }
    }
  } else if constexpr (C::kBackward) {
    load_transposed_bf16(tile, smem.stage_scales[stage], pair, a);
  } else {
    load_plain_bf16<C>(tile, smem.stage_scales[stage], pair, a);
  }
}

}  // namespace fp8lora::gemm
