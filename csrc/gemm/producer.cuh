// The producer warpgroup: one thread issues TMA loads, three warps gather scales.
#pragma once

#include "../launch.cuh"
#include "scheduler.cuh"

namespace fp8lora::gemm {

// The thread that issues TMA loads.
template <class C>
class Loader {
 public:
  __device__ Loader(const Params& p, const TensorMaps& maps, SharedStorage<C>& smem)
      : p_(p), maps_(maps), smem_(smem) {}

  // Keeps device memory busy while the small kernels before this one run: into the ring, then into
  // L2. Their own loads would queue behind a burst, so the polls' round trips set the pace.
  __device__ __forceinline__ void load_until_signal() {
    const Work work = work_of<C>(p_, first_piece(p_));
    int i = 0;
    do {
      CUTE_NO_UNROLL
      for (const int end = min(work.stages, i + p_.tile.stages_per_poll); i < end; ++i) {
        if (i < C::kStages) {
          load_weight(work, i);
          at_.advance();
        } else {
          cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&maps_.weight, i * C::kDepth, work.feature);
        }
      }
    } while (!is_raised(p_.signal));
    smem_.stages_ahead = min(i, C::kStages);
  }

  __device__ __forceinline__ void load_tiles() {
    int ahead = C::kNarrow && p_.signal ? smem_.stages_ahead : 0;
    for_each_tile<C>(p_, [&](const Work& work) {
      CUTE_NO_UNROLL
      for (int i = 0; i < work.stages; ++i, at_.advance()) {
        if (i >= ahead) load_weight(work, i);
        CUTE_UNROLL
        for (int box = 0; box < C::kXBoxes; ++box) {
          load_tokens(maps_.x, box, i * C::kDepth + box * (C::kDepth / C::kXBoxes), work);
        }
      }
      ahead = 0;
      if (C::kNarrow && work.is_last) start_next_kernel();
      CUTE_NO_UNROLL
      for (int i = 0; i < work.adapter_stages; ++i, at_.advance()) {
        claim_stage((C::kFeatures + tokens_in<C>(p_, work)) * kRowBytes);
        const int row = work.expert * p_.up.rows + work.feature;
        load(maps_.up, kKeep, stage().weight, i * kStageRanks, row);
        if constexpr (C::kNarrow) await_previous_kernel();
        load_tokens(maps_.low, 0, i * kStageRanks, work);
      }
    });
  }

 private:
  using Hint = cute::TMA::CacheHintSm90;
  static constexpr auto kKeep = uint64_t(Hint::EVICT_NORMAL);

  __device__ __forceinline__ auto& stage() const { return smem_.stages[at_.stage]; }
  __device__ __forceinline__ uint64_t* full() const {
    return reinterpret_cast<uint64_t*>(&smem_.full[at_.stage]);
  }

  __device__ __forceinline__ void claim_stage(uint32_t bytes) {
    smem_.empty[at_.stage].wait(at_.phase ^ 1);
    smem_.full[at_.stage].arrive_and_expect_tx(bytes);
  }

  __device__ __forceinline__ void load(const CUtensorMap& map, uint64_t hint, uint8_t* to,
                                       int column, int row) {
    cute::SM90_TMA_LOAD_2D::copy(&map, full(), hint, to, column, row);
  }

  __device__ __forceinline__ void load_weight(const Work& work, int index) {
    const bool is_read_once = C::kNarrow && (C::kGrouped || p_.out.rows <= C::kTokens);
    const int depth = index * C::kDepth;
    claim_stage(C::kFeatures * C::kDepth + C::kXBoxes * tokens_in<C>(p_, work) * kRowBytes);
    load(maps_.weight, is_read_once ? uint64_t(Hint::EVICT_FIRST) : kKeep, stage().weight,
         C::kBackward ? work.feature : depth,
         work.expert * p_.weight.rows + (C::kBackward ? depth : work.feature));
  }

  __device__ __forceinline__ void load_tokens(const CUtensorMap& map, int box, int column,
                                              const Work& work) {
    CUTE_UNROLL
    for (int first = 0; first < C::kTokens; first += C::kBoxTokens) {
      if (first >= tokens_in<C>(p_, work)) break;
      uint8_t* to = stage().x[box] + (first + own_offset_) * kRowBytes;
      const int token = work.token + first;
      if (p_.tile.multicast == 1) {
        load(map, kKeep, to, column, token);
      } else {
        cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&map, full(), 0b11, kKeep, to, column,
                                               token + own_offset_);
      }
    }
  }

  const Params& p_;
  const TensorMaps& maps_;
  SharedStorage<C>& smem_;
  const int own_offset_ = blockIdx.x % p_.tile.multicast * (C::kBoxTokens / p_.tile.multicast);
  Cursor<C> at_;
};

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
    const WeightScales& w = scales_of<C>(p, work.expert);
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
      smem.full[at.stage].arrive();
    }
  });
}

}  // namespace fp8lora::gemm
