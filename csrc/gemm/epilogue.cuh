// From accumulators to the output: the remaining scales and the bias, then the store.
#pragma once

#include "../hopper/wgmma.cuh"
#include "fragments.cuh"
#include "scheduler.cuh"

namespace fp8lora::gemm {

__device__ __forceinline__ void sync_warpgroup() {
  cutlass::arch::NamedBarrier::sync(128, threadIdx.x / 128);
}

// TMA stops only at the output's own edges, so at an expert's the warpgroup copies the rows itself.
__device__ __forceinline__ void store_rows(const Matrix& out, const uint8_t* staged, int feature,
                                           int token, int rows) {
  constexpr int kChunks = kRowBytes / 16;
  const int chunk = threadIdx.x % kChunks, column = feature + 8 * chunk;
  if (column >= out.columns) return;
  CUTE_NO_UNROLL
  for (int row = threadIdx.x % 128 / kChunks; row < rows; row += 128 / kChunks) {
    *vector_at(out, token + row, column) =
        *reinterpret_cast<const uint4*>(staged + swizzled<kRowBytes>(row, chunk));
  }
}

// A warpgroup fills `staged`, once its last store has read it. TMA then writes it out, while the
// next tile is being multiplied.
template <class C, class Fill>
__device__ __forceinline__ void stage_and_store(const Params& p, const TensorMaps& maps,
                                                const Work& work, const uint8_t* staged,
                                                int feature, int token, Fill&& fill) {
  const bool is_leader = threadIdx.x % 128 == 0;
  if (is_leader) cute::tma_store_wait<0>();
  sync_warpgroup();
  fill();
  cute::tma_store_fence();
  sync_warpgroup();
  if constexpr (C::kGrouped) {
    const int rows = min(work.end - token, C::kStagedTokens);
    int row = 0;
    CUTE_NO_UNROLL
    for (; row + C::kStoredTokens <= rows; row += C::kStoredTokens) {
      if (!is_leader) continue;
      cute::SM90_TMA_STORE_2D::copy(&maps.out, staged + row * kRowBytes, feature, token + row);
      cute::tma_store_arrive();
    }
    store_rows(p.out, staged + row * kRowBytes, feature, token + row, rows - row);
    __syncwarp();
  } else if (is_leader) {
    if (maps.adds_to_out) {
      cute::SM90_TMA_REDUCE_ADD_2D::copy(&maps.out, staged, feature, token);
    } else {
      cute::SM90_TMA_STORE_2D::copy(&maps.out, staged, feature, token);
    }
    cute::tma_store_arrive();
  }
}

// Constructed before the mainloop, which hides its loads, and applied after it.
template <class C, int tokens>
class ScalesAndBias {
 public:
  __device__ __forceinline__ ScalesAndBias(const Params& p, const Work& work) {
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x % 32 / 4 + 8 * half;
      const int feature = min(work.feature + feature_of_row<C>(row), p.out.columns - 1);
      // The FP8 backward's row scales lie along the depth, and were folded into the gradient.
      constexpr bool kScalesFeatures = C::kStageScales == 0 && !C::kBackward;
      feature_scales_[half] =
          kScalesFeatures ? scale_at(scales_of<C>(p, work.expert), feature, 0) : 1.f;
      const bool has_bias = !C::kBackward && p.bias;
      biases_[half] = has_bias ? __bfloat162float(p.bias[feature]) : 0.f;
    }
    if constexpr (C::kScalesTokensAtEnd) {
      CUTE_UNROLL
      for (int i = 0; i < kTokensPerThread; ++i) {
        const int token = min(work.token + 128 * i + int(threadIdx.x % 128), p.out.rows - 1);
        token_scales_[i] = __ldg(p.x_scales.data + token * p.x_scales.token_stride);
      }
    }
  }

  __device__ __forceinline__ void apply(Accumulator<tokens>& sums, SharedStorage<C>& smem) {
    float* shared = smem.token_scales[threadIdx.x / 128];
    if constexpr (C::kScalesTokensAtEnd) {
      CUTE_UNROLL
      for (int i = 0; i < kTokensPerThread; ++i) {
        const int token = 128 * i + threadIdx.x % 128;
        if (token < tokens) shared[token] = token_scales_[i];
      }
      sync_warpgroup();
    }
    CUTE_UNROLL
    for (int j = 0; j < tokens / 8; ++j) {
      float2 scale = C::kFp8 ? float2{1.f, 1.f} : float2{kRestoredAtEnd, kRestoredAtEnd};
      if constexpr (C::kScalesTokensAtEnd) {
        scale = reinterpret_cast<const float2*>(shared)[4 * j + threadIdx.x % 4];
      }
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        float& sum = sums[4 * j + i];
        sum *= i % 2 ? scale.y : scale.x;
        if constexpr (!C::kBackward) sum = fmaf(sum, feature_scales_[i / 2], biases_[i / 2]);
      }
    }
  }

 private:
  static constexpr int kTokensPerThread = ceil_div(tokens, 128);
  float feature_scales_[2], biases_[2], token_scales_[kTokensPerThread];
};

// Transposes the sums on their way into shared memory.
template <class C, int tokens>
__device__ __forceinline__ void store_with_tma(const Accumulator<tokens>& sums, const Params& p,
                                               const TensorMaps& maps, const Work& work,
                                               SharedStorage<C>& smem) {
  const int warpgroup = threadIdx.x / 128, warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  uint8_t* staged = smem.staged_output[warpgroup];
  auto write_16_tokens = [&](uint8_t* rows, const float* s) {
    if constexpr (C::kBackward) {  // a thread's two rows are adjacent features already
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int row = i / 2 * 8 + lane % 4 * 2 + i % 2, at = i / 2 * 4 + i % 2;
        auto* chunk = rows + swizzled<kRowBytes>(row, 2 * warp + lane / 16);
        reinterpret_cast<uint32_t*>(chunk)[lane / 4 % 4] = to_bf16x2(s[at], s[at + 2]);
      }
    } else {
      store_matrices<cute::SM90_U16x8_STSM_T>(
          rows + swizzled<kRowBytes>(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2), s);
    }
  };
  CUTE_UNROLL
  for (int first = 0; first < tokens; first += C::kStagedTokens) {
    const int feature = work.feature + 64 * warpgroup;
    stage_and_store<C>(p, maps, work, staged, feature, work.token + first, [&] {
      CUTE_UNROLL
      for (int token = 0; token < C::kStagedTokens && first + token < tokens; token += 16) {
        write_16_tokens(staged + token * kRowBytes, sums + (first + token) / 2);
      }
    });
  }
}

}  // namespace fp8lora::gemm
