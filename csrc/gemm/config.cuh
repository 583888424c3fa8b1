// The compile-time shape of a GEMM kernel, and its shared memory.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include <algorithm>
#include <cute/tensor.hpp>

#include "../hopper/tile.cuh"
#include "params.h"

namespace fp8lora::gemm {

constexpr int kScaleWarps = 3;
constexpr int kStageRanks = 64;  // the adapter's ranks in one stage

// No tile splits the depth, so the order of a sum is the same for any tile, and for any batch. A
// few tokens get narrow tiles instead, which spread the weight over more multiprocessors.
template <Direction direction, Mode mode, int tokens, bool grouped, bool narrow = tokens <= 64>
struct Config {
  static constexpr Mode kMode = mode;
  static constexpr bool kGrouped = grouped;
  static constexpr bool kBackward = direction == Direction::kBackward;
  static constexpr bool kNarrow = narrow;
  static_assert(!(kNarrow && kBackward), "the backward's fragments need 128 features in a row");
  static constexpr int kTokens = tokens;
  static constexpr int kFeatures = kNarrow ? 64 : 128;  // 16 for each consumer warp
  static constexpr int kConsumerWarps = kFeatures / 16;
  static constexpr bool kFp8 = mode == Mode::kFp8Row || mode == Mode::kFp8Block;
  static constexpr bool kTokensAreRows = mode == Mode::kFp8Block && !kBackward && !kNarrow;
  using Element = std::conditional_t<kFp8, cute::float_e4m3_t, cute::bfloat16_t>;

  // An expert's tokens are shared evenly among its largest tiles, in whole boxes. A tile loads only
  // the boxes that it has, and multiplies only the halves of them that it has.
  static constexpr bool kShrinks = grouped && tokens == 256;
  static constexpr int kBoxTokens = kShrinks ? 64 : tokens;

  // TMA takes longer over a row of zeros past the edge than over a real one. So narrow tiles share
  // the tokens evenly, and load and store only their own. What else they multiply is never read.
  static constexpr bool kEvensOut = kNarrow && !grouped;

  // Tiles in flight form a patch about as wide as it is tall, which keeps their inputs in L2.
  static constexpr uint32_t kBandHeight = 2048 / tokens;

  // Decode is bound by reading the weight, which streams best in whole 128-byte rows.
  static constexpr int kDepth = kFp8 || kNarrow ? 128 : 64;
  static constexpr int kXBoxes = kDepth * sizeof(Element) / kRowBytes;
  static constexpr int kXBoxBytes = tokens * kRowBytes;
  static constexpr int kSteps = 4 * kXBoxes;  // wgmma instructions along a stage's depth
  static constexpr int kWeightRowBytes = kBackward ? kFeatures : kDepth;

  // Words of scales that change from stage to stage; producer.cuh says what they are.
  static constexpr int kStageScales = mode == Mode::kFp8Block ? (kBackward ? 1 : tokens)
                                      : mode == Mode::kBf16Block
                                          ? (kBackward ? kDepth : 2 * kFeatures)
                                          : 0;
  static constexpr int kThreads = 32 * kConsumerWarps + (kNarrow && !kStageScales ? 32 : 128);
  static constexpr bool kScalesTokensAtEnd = kFp8 && (mode == Mode::kFp8Row || kBackward);

  // FP8's largest tile gives up a stage, so that its whole output can drain in the background;
  // experts' weights miss L2, and need that stage more. A narrow tile leaves room for the small
  // kernels around it, but not for a second block of its own.
  static constexpr int kStageBytes = kFeatures * kRowBytes + kXBoxes * kXBoxBytes;
  static constexpr int kRingKiB = kNarrow ? 160 : tokens == 256 && kFp8 && !grouped ? 144 : 192;
  static constexpr int kStages = kRingKiB * 1024 / kStageBytes;
  static_assert(kStages >= kScaleWarps, "a scale warp must not get two phases ahead of a barrier");

  // Tokens of output that wait in shared memory for TMA at one time: what the stages leave.
  static constexpr int kStagedTokens = kRingKiB < 192                 ? tokens
                                       : kStages * kStageScales > 512 ? 64
                                                                      : 128;
  static constexpr int kStoredTokens = grouped ? std::min(tokens, 64) : kStagedTokens;  // by a TMA
};

template <int tokens>
using LongConfig = Config<Direction::kForward, Mode::kFp8Row, tokens, false, true>;

template <class C>
struct SharedStorage {
  struct Stage {
    uint8_t weight[C::kFeatures * kRowBytes];  // or `up`, in the adapter's stages
    uint8_t x[C::kXBoxes][C::kXBoxBytes];      // or `low`
  };

  Stage stages[C::kStages];
  uint8_t staged_output[C::kFeatures / 64][C::kStagedTokens * kRowBytes];
  alignas(16) uint32_t stage_scales[C::kStages][std::max(C::kStageScales, 4)];
  alignas(16) float token_scales[2][C::kScalesTokensAtEnd ? C::kTokens : 4];
  cutlass::arch::ClusterTransactionBarrier full[C::kStages];
  cutlass::arch::ClusterBarrier empty[C::kStages];
  int stages_ahead;  // whose weight was loaded before the signal came
};

struct TensorMaps {
  CUtensorMap weight, x, up, low, out;
  bool adds_to_out;
};

__device__ __forceinline__ float scale_at(const WeightScales& s, int row, int column) {
  return __ldg(s.data +
               (row / s.block_rows * s.row_stride + column / s.block_columns * s.column_stride));
}

template <class C>
__device__ __forceinline__ decltype(auto) scales_of(const Params& p, int expert) {
  if constexpr (C::kGrouped) {
    WeightScales own = p.weight_scales;
    own.data += expert * p.experts.scale_stride;
    return own;
  } else {
    return (p.weight_scales);
  }
}

// The bf16 modes read a weight as 2^-120 times its value (see fragments.cuh). Its multiplier
// restores 2^112, which leaves room for scales up to 65536, and the epilogue restores the rest.
constexpr float kRestoredInLoop = 0x1p112f, kRestoredAtEnd = 0x1p8f;

}  // namespace fp8lora::gemm
