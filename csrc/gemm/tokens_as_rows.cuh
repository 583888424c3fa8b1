// The consumers of the large block-scaled forward, the one GEMM whose operands trade places.
//
// Its scales vary by token in every stage. As wgmma's columns, a thread would touch 64 tokens; as
// rows, it touches 4. Each warpgroup takes half of the tile's tokens, in bands of 64 x 128.
#pragma once

#include "epilogue.cuh"
#include "ring.cuh"

namespace fp8lora::gemm {

template <class C>
class TokensAsRows {
 public:
  __device__ explicit TokensAsRows(Ring<C>& ring) : ring_(ring) {}

  __device__ __forceinline__ void compute(const Params& p, const TensorMaps& maps,
                                          const Work& work) {
    multiply(work.last_stage - work.first_stage);
    if (p.bias) add_bias(p, work);
    ring_.for_adapter(sums_, work.adapter_stages, p.low.columns, [&](int stage, int step) {
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int i = 0; i < 2 * kBands; ++i) {
        issue<cute::bfloat16_t>(sums_ + i / 2 * kBandSums, stage, i / 2, step + i % 2, true);
      }
    });
    store(maps, work);
  }

 private:
  static constexpr int kBands = C::kTokens / 128, kBandSums = kTileFeatures / 2;

  template <class T>
  __device__ __forceinline__ void issue(float* d, int stage, int band, int step, bool add) {
    const Descriptor x = ring_.x(stage, 0) + (first_token_ + 64 * band) * (kRowBytes / 16);
    wgmma<T, kTileFeatures>(d, x + 2 * step, descriptor(ring_.weight(stage)) + 2 * step, add);
  }

  __device__ __forceinline__ void multiply(int stages) {
    const int row =
        keep_in_register(first_token_ + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4);
    CUTE_NO_UNROLL
    for (int done = 0; done < stages; ++done) {
      const int stage = ring_.acquire();
      CUTE_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const float* scales = ring_.scales(stage) + row + 64 * band;
        float scale[] = {scales[0], scales[8]}, product[kBandSums];
        cute::warpgroup_arrive();
        CUTE_UNROLL
        for (int step = 0; step < C::kSteps; ++step) {
          issue<typename C::Element>(product, stage, band, step, step > 0);
        }
        cute::warpgroup_commit_batch();
        pin(scale);
        cute::warpgroup_wait<0>();
        pin(product);
        if (band == kBands - 1) ring_.release(stage);
        CUTE_UNROLL
        for (int i = 0; i < kBandSums; ++i) {
          sums_[band * kBandSums + i] += product[i] * scale[i / 2 % 2];
          cute::warpgroup_fence_operand(sums_[band * kBandSums + i]);
        }
      }
    }
  }

  __device__ __forceinline__ void add_bias(const Params& p, const Work& work) {
    CUTE_UNROLL
    for (int i = 0; i < kBands * kBandSums; ++i) {
      const int feature = work.feature + i % kBandSums / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      sums_[i] += __bfloat162float(p.bias[min(feature, p.out.columns - 1)]);
    }
  }

  // In pieces of 64 x 64, through as many slots as the warpgroup's staging buffer has.
  __device__ __forceinline__ void store(const TensorMaps& maps, const Work& work) {
    constexpr int kSlots = C::kStagedTokens / 64;
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
    CUTE_UNROLL
    for (int piece = 0; piece < 2 * kBands; ++piece) {
      uint8_t* staged =
          ring_.smem.staged_output[threadIdx.x / 128] + piece % kSlots * 64 * kRowBytes;
      const int token = work.token + first_token_ + piece / 2 * 64;
      stage_and_store<kSlots - 1>(maps, staged, work.feature + piece % 2 * 64, token, [&] {
        CUTE_UNROLL
        for (int i = 0; i < 4; ++i) {
          store_matrices<cute::SM90_U32x4_STSM_N>(staged + swizzled<kRowBytes>(row, 2 * i + half),
                                                  sums_ + 32 * piece + 8 * i);
        }
      });
    }
  }

  Ring<C>& ring_;
  const int first_token_ = cutlass::canonical_warp_group_idx() * (C::kTokens / 2);
  Accumulator<C::kTokens> sums_ = {};
};

}  // namespace fp8lora::gemm
