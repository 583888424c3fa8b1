// The producer warpgroup: one thread issues TMA loads, three warps gather scales.
#pragma once

#include "scheduler.cuh"

namespace fp8lora::gemm {

template <class C>
__device__ __forceinline__ void load_tiles(const Params& p, const TensorMaps& maps,
                                           SharedStorage<C>& smem) {
  using Hint = cute::TMA::CacheHintSm90;
  constexpr auto kKeep = uint64_t(Hint::EVICT_NORMAL);
  constexpr auto kWeightHint = uint64_t(C::kPersistent ? Hint::EVICT_NORMAL : Hint::EVICT_FIRST);
  const int own_tokens = C::kTokens / p.tile.multicast;
  const int own_offset = blockIdx.x % p.tile.multicast * own_tokens;
  const uint16_t sharers = 0b11 << first_multicast_rank(p);
  Cursor<C> at;

  auto claim_stage = [&](uint32_t bytes) {
    smem.empty[at.stage].wait(at.phase ^ 1);
    smem.full[at.stage].arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(&smem.full[at.stage]);
  };
  auto load_tokens = [&](const CUtensorMap& map, uint64_t* full, int box, int column, int token) {
    uint8_t* to = smem.stages[at.stage].x[box] + own_offset * kRowBytes;
    if (p.tile.multicast == 1) {
      cute::SM90_TMA_LOAD_2D::copy(&map, full, kKeep, to, column, token);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, full, sharers, kKeep, to, column,
                                             token + own_offset);
    }
  };

  for_each_tile<C>(p, [&](const Work& work) {
    for (int step = work.first_step; step < work.last_step; ++step, at.advance()) {
      const int depth = step * C::kDepth;
      uint64_t* full = claim_stage(kTileFeatures * C::kDepth + C::kXBoxes * C::kXBoxBytes);
      cute::SM90_TMA_LOAD_2D::copy(&maps.weight, full, kWeightHint, smem.stages[at.stage].weight,
                                   C::kBackward ? work.feature : depth,
                                   C::kBackward ? depth : work.feature);
      CUTE_UNROLL
      for (int box = 0; box < C::kXBoxes; ++box) {
        load_tokens(maps.x, full, box, depth + box * (C::kDepth / C::kXBoxes), work.token);
      }
    }
    for (int step = 0; step < work.adapter_steps; ++step, at.advance()) {
      uint64_t* full = claim_stage(kTileFeatures * kRowBytes + C::kXBoxBytes);
      cute::SM90_TMA_LOAD_2D::copy(&maps.up, full, kKeep, smem.stages[at.stage].weight,
                                   step * kStageRanks, work.feature);
      if (p.low_is_in_flight) asm volatile("griddepcontrol.wait;" ::: "memory");
      load_tokens(maps.low, full, 0, step * kStageRanks, work.token);
    }
  });
}

// Scale `i` of the stage at `depth`. Indices past an edge are clamped: TMA gave them zeros.
template <class C>
__device__ __forceinline__ float stage_scale(const Params& p, const Work& work, int depth, int i) {
  const int feature = min(work.feature, p.out.columns - 1);
  if constexpr (C::kMode == Mode::kBlock && C::kBackward) {  // the tile's one block
    return scale_at(p.weight_scales, depth, feature);
  } else if constexpr (C::kMode == Mode::kBlock) {  // that block's, times each token's
    const int token = min(work.token + i, p.out.rows - 1);
    const Scales& x = p.x_scales;
    return __ldg(x.data + token * x.row_stride + depth / C::kDepth * x.column_stride) *
           scale_at(p.weight_scales, feature, depth);
  } else if constexpr (C::kBackward) {  // one for each row of the weight's tile
    return scale_at(p.weight_scales, min(depth + i, p.weight.rows - 1), feature);
  } else {
    return scale_at(p.weight_scales, min(feature + i, p.weight.rows - 1), depth);
  }
}

// An fp32 scale as the sum of two bf16 values, so that bf16 arithmetic rounds `q * scale` once.
__device__ __forceinline__ uint32_t split_in_two(float scale) {
  const float high = __bfloat162float(__float2bfloat16(scale));
  const __nv_bfloat162 pair = __floats2bfloat162_rn(high, scale - high);
  return reinterpret_cast<const uint32_t&>(pair);
}

// The warps take stages in turn, so each has three stages' time to hide its loads.
template <class C>
__device__ __forceinline__ void load_scales(const Params& p, SharedStorage<C>& smem, int warp) {
  constexpr int kPerLane = ceil_div(C::kStageScales, 32);
  const int lane = threadIdx.x % 32;
  Cursor<C> at;
  int until_turn = warp;

  for_each_tile<C>(p, [&](const Work& work) {
    for (int step = work.first_step; step < work.last_step + work.adapter_steps;
         ++step, at.advance()) {
      if (until_turn-- > 0) continue;
      until_turn = kScaleWarps - 1;
      const int depth = min(step, work.last_step - 1) * C::kDepth;  // the adapter ignores them
      float scales[kPerLane];
      CUTE_UNROLL
      for (int i = 0; i < kPerLane; ++i) scales[i] = stage_scale<C>(p, work, depth, 32 * i + lane);
      smem.empty[at.stage].wait(at.phase ^ 1);
      CUTE_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        if (32 * i + lane < C::kStageScales) {
          smem.stage_scales[at.stage][32 * i + lane] =
              C::kFp8 ? __float_as_uint(scales[i]) : split_in_two(scales[i]);
        }
      }
      __syncwarp();
      if (lane == 0) smem.full[at.stage].arrive();
    }
  });
}

}  // namespace fp8lora::gemm
