// The producer warpgroup: one thread issues TMA loads, three warps gather scales.
#pragma once

#include "scheduler.cuh"

namespace fp8lora::gemm {

// Keeps device memory busy while the small kernels before this one run.
template <class C>
__device__ __forceinline__ void prefetch_weight(const Params& p, const TensorMaps& maps) {
  const Work work = work_of<C>(p, first_piece(p));
  if (work.token > 0) return;
  CUTE_NO_UNROLL
  for (int i = 0; i < min(work.stages, p.tile.prefetch_stages); ++i) {
    cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&maps.weight, i * C::kDepth, work.feature);
  }
}

template <class C>
__device__ __forceinline__ void load_tiles(const Params& p, const TensorMaps& maps,
                                           SharedStorage<C>& smem) {
  using Hint = cute::TMA::CacheHintSm90;
  constexpr auto kKeep = uint64_t(Hint::EVICT_NORMAL);
  const bool is_read_once = C::kNarrow && p.out.rows <= C::kTokens;
  const uint64_t weight_hint = is_read_once ? uint64_t(Hint::EVICT_FIRST) : kKeep;
  const int own_tokens = C::kTokens / p.tile.multicast;
  const int own_offset = blockIdx.x % p.tile.multicast * own_tokens;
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
      cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, full, 0b11, kKeep, to, column,
                                             token + own_offset);
    }
  };

  for_each_tile<C>(p, [&](const Work& work) {
    CUTE_NO_UNROLL
    for (int i = 0; i < work.stages; ++i, at.advance()) {
      const int depth = i * C::kDepth;
      uint64_t* full = claim_stage(C::kFeatures * C::kDepth + C::kXBoxes * C::kXBoxBytes);
      cute::SM90_TMA_LOAD_2D::copy(&maps.weight, full, weight_hint, smem.stages[at.stage].weight,
                                   C::kBackward ? work.feature : depth,
                                   C::kBackward ? depth : work.feature);
      CUTE_UNROLL
      for (int box = 0; box < C::kXBoxes; ++box) {
        load_tokens(maps.x, full, box, depth + box * (C::kDepth / C::kXBoxes), work.token);
      }
    }
    CUTE_NO_UNROLL
    for (int i = 0; i < work.adapter_stages; ++i, at.advance()) {
      uint64_t* full = claim_stage(C::kFeatures * kRowBytes + C::kXBoxBytes);
      cute::SM90_TMA_LOAD_2D::copy(&maps.up, full, kKeep, smem.stages[at.stage].weight,
                                   i * kStageRanks, work.feature);
      load_tokens(maps.low, full, 0, i * kStageRanks, work.token);
    }
  });
}

// One lane's share of a stage's scales. Indices past an edge are clamped: TMA gave them zeros.
//
//   FP8 forward   a float for each token: its own scale, times the tile's block's
//   FP8 backward  the block's scale alone
//   bf16          a bf16x2 multiplier for each register of a fragment, in the order of use. It is
//                 stored as high + low, so that bf16 arithmetic rounds `q * scale` only once.
template <class C>
class StageScales {
 public:
  __device__ __forceinline__ StageScales(const Params& p, const Work& work, int depth) {
    const WeightScales& w = p.weight_scales;
    const int feature = min(work.feature, p.out.columns - 1), last_row = p.weight.rows - 1;
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const int entry = 32 * i + threadIdx.x % 32;
      if constexpr (C::kFp8 && C::kBackward) {
        values_[i] = {scale_at(w, depth, feature), 1.f};
      } else if constexpr (C::kFp8) {
        const TokenScales& x = p.x_scales;
        const float* group = x.data + uint32_t(depth) / C::kDepth * x.group_stride;
        const uint32_t token = min(work.token + entry, p.out.rows - 1);
        values_[i] = {scale_at(w, feature, depth), __ldg(group + token * x.token_stride)};
      } else if constexpr (C::kBackward) {
        const int row = depth + entry / 16 * 32 + entry % 4 * 8 + entry / 4 % 4 * 2;
        values_[i] = {scale_at(w, min(row, last_row), feature),
                      scale_at(w, min(row + 1, last_row), feature)};
      } else {
        const int row = feature + entry / 16 * 16 + entry % 2 * 8 + entry / 2 % 8;
        values_[i].x = values_[i].y = scale_at(w, min(row, last_row), depth);
      }
    }
  }

  __device__ __forceinline__ void write(uint32_t* to) const {
    CUTE_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      const int entry = 32 * i + threadIdx.x % 32;
      if (entry >= kEntries) continue;
      if constexpr (C::kFp8) {
        to[entry] = __float_as_uint(values_[i].x * values_[i].y);
      } else {
        const float x = values_[i].x * kRestoredInLoop, y = values_[i].y * kRestoredInLoop;
        const uint32_t high = to[entry] = to_bf16x2(x, y);
        to[kEntries + entry] =
            to_bf16x2(x - __uint_as_float(high << 16), y - __uint_as_float(high & 0xffff0000));
      }
    }
  }

 private:
  static constexpr int kEntries = C::kFp8 ? C::kStageScales : C::kStageScales / 2;
  static constexpr int kPerLane = ceil_div(kEntries, 32);
  float2 values_[kPerLane];
};

// The warps take stages in turn, so each has three stages' time to hide its loads.
template <class C>
__device__ __forceinline__ void load_scales(const Params& p, SharedStorage<C>& smem, int warp) {
  Cursor<C> at;
  int until_turn = warp;

  for_each_tile<C>(p, [&](const Work& work) {
    CUTE_NO_UNROLL
    for (int i = 0; i < work.stages + work.adapter_stages; ++i, at.advance()) {
      if (until_turn-- > 0) continue;
      until_turn = kScaleWarps - 1;
      const int depth = min(i, work.stages - 1) * C::kDepth;  // the adapter ignores them
      const StageScales<C> scales(p, work, depth);
      smem.empty[at.stage].wait(at.phase ^ 1);
      scales.write(smem.stage_scales[at.stage]);
      __syncwarp();
      if (threadIdx.x % 32 == 0) smem.full[at.stage].arrive();
    }
  });
}

}  // namespace fp8lora::gemm
