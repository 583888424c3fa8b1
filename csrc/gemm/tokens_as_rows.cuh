// The consumers of the large block-scaled forward, the one GEMM whose operands trade places.
//
// Its scales vary by token in every stage. As wgmma's columns, a thread would touch 32 tokens; as
// rows, it touches 2. Each warpgroup takes 64 tokens. That leaves registers for two products, so
// one stage's is scaled into the sums while the next is multiplied, which beats a larger tile.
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
    multiply(work.stages);
    if (p.bias) add_bias(p, work);
    ring_.for_adapter(sums_, work.adapter_stages, p.low.columns, [&](int stage, int step) {
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) issue<cute::bfloat16_t>(sums_, stage, step + i, true);
    });
    store(p, maps, work);
  }

 private:
  static_assert(C::kTokens == 128);
  static constexpr int kSums = C::kFeatures / 2;
  static constexpr int kRun = 4;  // stages that are unrolled; no wgmma stays in flight past them

  struct Product {
    float values[kSums], scales[2];
    int stage;
  };

  template <class T>
  __device__ __forceinline__ void issue(float* d, int stage, int step, bool add) {
    const Descriptor x = ring_.x(stage, 0) + first_token_ * (kRowBytes / 16);
    wgmma<T, C::kFeatures>(d, x + 2 * step, descriptor(ring_.weight(stage)) + 2 * step, add);
  }

  __device__ __forceinline__ void start(Product& product, int row) {
    product.stage = ring_.acquire();
    const float* scales = ring_.scales(product.stage) + row;
    product.scales[0] = scales[0];
    product.scales[1] = scales[8];
    cute::warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < C::kSteps; ++step) {
      issue<typename C::Element>(product.values, product.stage, step, step > 0);
    }
    cute::warpgroup_commit_batch();
    pin(product.scales);
  }

  template <int still_in_flight>
  __device__ __forceinline__ void finish(Product& product) {
    cute::warpgroup_wait<still_in_flight>();
    pin(product.values);
    ring_.release(product.stage);
    CUTE_UNROLL
    for (int i = 0; i < kSums; ++i) {
      sums_[i] += product.values[i] * product.scales[i / 2 % 2];
      cute::warpgroup_fence_operand(sums_[i]);
    }
  }

  __device__ __forceinline__ void multiply(int stages) {
    const int row =
        keep_in_register(first_token_ + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4);
    Product products[2];
    CUTE_NO_UNROLL
    for (; stages >= kRun; stages -= kRun) {
      start(products[0], row);
      CUTE_UNROLL
      for (int i = 1; i < kRun; ++i) {
        start(products[i % 2], row);
        finish<1>(products[(i - 1) % 2]);
      }
      finish<0>(products[(kRun - 1) % 2]);
    }
    CUTE_NO_UNROLL
    for (; stages > 0; --stages) {
      start(products[0], row);
      finish<0>(products[0]);
    }
  }

  __device__ __forceinline__ void add_bias(const Params& p, const Work& work) {
    CUTE_UNROLL
    for (int i = 0; i < kSums; ++i) {
      const int feature = work.feature + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      sums_[i] += __bfloat162float(p.bias[min(feature, p.out.columns - 1)]);
    }
  }

  // In two pieces of 64 x 64, each of which fills the warpgroup's staging buffer.
  __device__ __forceinline__ void store(const Params& p, const TensorMaps& maps, const Work& work) {
    static_assert(C::kStagedTokens == 64);
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 16, half = threadIdx.x % 32 / 16;
    CUTE_UNROLL
    for (int piece = 0; piece < 2; ++piece) {
      uint8_t* staged = ring_.smem.staged_output[threadIdx.x / 128];
      const int token = work.token + first_token_;
      stage_and_store<C>(p, maps, work, staged, work.feature + piece * 64, token, [&] {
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
