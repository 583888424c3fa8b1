// One stage of an adapter's product: 128 rows of the result, over 64 terms of its sum.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include "../elementwise/gate.cuh"
#include "../hopper/wgmma.cuh"
#include "params.h"

namespace fp8lora::adapter {

constexpr int kThreads = 256, kRows = 128;
constexpr int kBoxRanks = 32, kBoxRowBytes = 2 * kBoxRanks;

enum class Over { kFeatures, kTokens, kGatedTokens };

template <Over over, int ranks, int blocks_per_multiprocessor = 2>
struct Config {
  static constexpr bool kOverTokens = over != Over::kFeatures;
  static constexpr int kInputs = over == Over::kGatedTokens ? 2 : 1;
  static constexpr int kRanks = ranks, kBlocksPerMultiprocessor = blocks_per_multiprocessor;

  struct Stage {
    uint8_t wide[kInputs][2][64 * kRowBytes];  // 64 tokens x 64 features for each warpgroup
    uint8_t narrow[ranks / kBoxRanks][Depth::kStep * kBoxRowBytes];
  };
  static constexpr int kStages = 216 * 1024 / kBlocksPerMultiprocessor / sizeof(Stage);
};

__device__ __forceinline__ void load_box(const CUtensorMap& map,
                                         cutlass::arch::ClusterTransactionBarrier& full,
                                         uint8_t* to, int column, int row) {
  cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&full),
                               uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), to, column, row);
}

template <class C>
__device__ __forceinline__ void load_narrow(typename C::Stage& stage,
                                            cutlass::arch::ClusterTransactionBarrier& full,
                                            const CUtensorMap& map, int rank, int term) {
  CUTE_UNROLL
  for (int box = 0; box < C::kRanks / kBoxRanks; ++box) {
    load_box(map, full, stage.narrow[box], rank + box * kBoxRanks, term);
  }
}

// This warp's 16 rows, over the stage's `part`th 16 terms.
template <class C>
__device__ __forceinline__ void load_fragment(const typename C::Stage& stage, int part,
                                              Activation f, Fragment& a) {
  const int warpgroup = threadIdx.x / 128, warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  if constexpr (C::kOverTokens) {
    const int at =
        swizzled<kRowBytes>(16 * part + lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    load_matrices<cute::SM75_U16x8_LDSM_T>(stage.wide[0][warpgroup] + at, a);
    if constexpr (C::kInputs == 2) {
      Fragment ups;
      load_matrices<cute::SM75_U16x8_LDSM_T>(stage.wide[1][warpgroup] + at, ups);
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float2 gate = from_bf16x2(a[i]), up = from_bf16x2(ups[i]);
        a[i] = to_bf16x2(gated(f, gate.x, up.x), gated(f, gate.y, up.y));
      }
    }
  } else {
    const int at = swizzled<kRowBytes>(16 * warp + lane % 16, 2 * part + lane / 16);
    load_matrices<cute::SM75_U32x4_LDSM_N>(stage.wide[0][warpgroup] + at, a);
  }
}

template <class C>
__device__ __forceinline__ void multiply_stage(Accumulator<C::kRanks>& sums,
                                               const typename C::Stage& stage, Activation f) {
  Fragment a[4];
  CUTE_UNROLL
  for (int part = 0; part < 4; ++part) load_fragment<C>(stage, part, f, a[part]);
  pin(a);
  pin(sums);
  cute::warpgroup_arrive();
  CUTE_UNROLL
  for (int part = 0; part < 4; ++part) {
    const Descriptor b = descriptor(stage.narrow[0], sizeof(stage.narrow[0])) + part * kBoxRowBytes;
    wgmma<cute::bfloat16_t, C::kRanks, Major::MN, kBoxRowBytes>(sums, a[part], b);
  }
  cute::warpgroup_commit_batch();
  cute::warpgroup_wait<0>();
  pin(sums);
}

}  // namespace fp8lora::adapter
