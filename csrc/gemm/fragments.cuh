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

template <class C>
__device__ __forceinline__ int feature_of_row(int row) {
  return threadIdx.x / 32 * 16 + (C::kBackward ? 2 * (row % 8) + row / 8 : row);
}

// A tile with a row for each feature, in the type that wgmma takes: the FP8 forward, and `up`.
template <class C>
class PlainFragments {
 public:
  __device__ __forceinline__ void load(const uint8_t* tile, int step, Fragment& a) const {
    load_matrices<cute::SM75_U32x4_LDSM_N>(tile + (offset_ ^ 32 * step), a);
  }

 private:
  const int offset_ = keep_in_register(
      swizzled<kRowBytes>(feature_of_row<C>(threadIdx.x % 16), threadIdx.x % 32 / 16));
};

// The FP8 backward. A thread needs four adjacent rows, and gets two from each transposed matrix.
// Threads 2 and 3 of a quad take their pairs in the opposite order, to use all the banks.
class TransposedFragments {
 public:
  __device__ __forceinline__ void load(const uint8_t* tile, int step, Fragment& a) const {
    uint32_t pairs[4];
    load_matrices<cute::SM75_U16x8_LDSM_T>(tile + 32 * step * kRowBytes + offset_, pairs);
    a[0] = permute(pairs[0], pairs[1], even_);
    a[1] = permute(pairs[0], pairs[1], odd_);
    a[2] = permute(pairs[2], pairs[3], even_);
    a[3] = permute(pairs[2], pairs[3], odd_);
  }

 private:
  __device__ static int row_to_address(int lane) {
    const int receiver = lane % 8 / 2;
    return lane / 16 * 16 + 4 * receiver + 2 * (lane / 8 % 2 ^ receiver / 2) + lane % 2;
  }

  const int offset_ =
      keep_in_register(swizzled<kRowBytes>(row_to_address(threadIdx.x % 32), threadIdx.x / 32));
  const int even_ = keep_in_register(threadIdx.x % 4 < 2 ? 0x6420 : 0x2064);
  const int odd_ = keep_in_register(even_ + 0x1111);
};

// Both bf16 directions. Fetching and converting are separate, so that they can be pipelined.
template <class C>
class DequantizedFragments {
 public:
  // The bytes of two wgmma steps, and their multipliers as sums of two bf16x2 values.
  struct Raw {
    uint32_t bytes[8];
    alignas(16) uint32_t high[4], low[4];
  };

  __device__ __forceinline__ Raw fetch(const SharedStorage<C>& smem, int stage, int pair) const {
    const uint8_t* tile = smem.stages[stage].weight;
    const uint32_t* scales = smem.stage_scales[stage] + scale_offset_;
    Raw raw;
    if constexpr (C::kBackward) {
      load_matrices<cute::SM75_U16x8_LDSM_T>(tile + 32 * pair * kRowBytes + offset_, raw.bytes);
      copy<uint4>(raw, scales + 16 * pair);
    } else {
      // ldmatrix would hand a thread four adjacent bytes, where a fragment wants two and two.
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) {
        const uint8_t* chunk = tile + (offset_ ^ 16 * (2 * pair + i / 4));
        raw.bytes[i] = *reinterpret_cast<const uint16_t*>(chunk + i % 2 * 8 * C::kWeightRowBytes +
                                                          i / 2 % 2 * 8);
      }
      if constexpr (kHasScales) copy<uint2>(raw, scales);
    }
    return raw;
  }

  __device__ __forceinline__ static void convert(const Raw& raw, int step, Fragment& a) {
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int word = C::kBackward ? 2 * step + i / 2 : 4 * step + i;
      const int scale = C::kBackward ? word : i % 2;
      const uint32_t selector = !C::kBackward ? 0x9180 : i % 2 ? 0xb391 : 0xa280;
      const __nv_bfloat162 tiny = tiny_pair(raw.bytes[word], selector);
      __nv_bfloat162 value;
      if constexpr (!kHasScales) {
        value = __hmul2_rn(tiny, __float2bfloat162_rn(kRestoredInLoop));
      } else {
        value = __hfma2(tiny, as_pair(raw.high[scale]), __hmul2_rn(tiny, as_pair(raw.low[scale])));
      }
      a[i] = reinterpret_cast<const uint32_t&>(value);
    }
  }

 private:
  static constexpr bool kHasScales = C::kStageScales > 0;

  __device__ static __nv_bfloat162 as_pair(uint32_t bits) {
    return reinterpret_cast<const __nv_bfloat162&>(bits);
  }

  template <class Words>
  __device__ __forceinline__ static void copy(Raw& raw, const uint32_t* scales) {
    reinterpret_cast<Words&>(raw.high) = *reinterpret_cast<const Words*>(scales);
    reinterpret_cast<Words&>(raw.low) =
        *reinterpret_cast<const Words*>(scales + C::kStageScales / 2);
  }

  const int offset_ = keep_in_register(
      C::kBackward ? swizzled<kRowBytes>(threadIdx.x % 32, threadIdx.x / 32)
                   : swizzled<C::kWeightRowBytes>(feature_of_row<C>(threadIdx.x % 32 / 4), 0) +
                         threadIdx.x % 4 * 2);
  const int scale_offset_ =
      keep_in_register(C::kBackward ? threadIdx.x % 4 * 4 : threadIdx.x / 4 * 2);
};

template <class C>
using WeightFragments =
    std::conditional_t<!C::kFp8, DequantizedFragments<C>,
                       std::conditional_t<C::kBackward, TransposedFragments, PlainFragments<C>>>;

}  // namespace fp8lora::gemm
