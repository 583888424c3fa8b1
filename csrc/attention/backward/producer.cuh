// The warp that loads: a tile's own rows once, then the rows that they meet, stage by stage.
#pragma once

#include "config.cuh"

namespace fp8lora::attention {

template <class C>
class Producer {
 public:
  __device__ Producer(const Backward& p, const TensorMaps& maps, SharedStorage<C>& smem)
      : p_(p), maps_(maps), smem_(smem), group_(p.heads / p.kv_heads) {}

  // The held rows cannot be replaced until the last work is done. Meanwhile they get as far as L2,
  // and the first stages are filled.
  __device__ __forceinline__ void load(const Work<C>& work) {
    prefetch_held(work);
    const int stages = work.steps * (C::kHoldsKeys ? group_ : 1);
    CUTE_NO_UNROLL
    for (int i = 0;; ++i) {
      if (i == min(stages, 2)) load_held(work);
      if (i == stages) return;
      if constexpr (C::kHoldsKeys) {
        stream_queries(work.streamed_row(i / group_), work.head * group_ + i % group_);
      } else {
        smem_.empty[at_.stage].wait(at_.phase ^ 1);
        fill_stage(work.streamed_row(i), work.head / group_);
      }
    }
  }

 private:
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

  template <int bytes>
  __device__ __forceinline__ static void load_pair(uint8_t (&to)[2][bytes], Barrier& full,
                                                   const CUtensorMap (&maps)[2], int row,
                                                   int head) {
    __syncwarp();
    if (!cute::elect_one_sync()) return;
    full.arrive_and_expect_tx(sizeof(to));
    CUTE_UNROLL
    for (int i = 0; i < 2 * C::kBoxes; ++i) {
      const int which = i / C::kBoxes, box = i % C::kBoxes;
      cute::SM90_TMA_LOAD_2D::copy(&maps[which], reinterpret_cast<uint64_t*>(&full),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   to[which] + box * bytes / C::kBoxes,
                                   head * C::kDim + box * kBoxColumns, row);
    }
  }

  __device__ __forceinline__ void prefetch_held(const Work<C>& work) const {
    __syncwarp();
    if (!cute::elect_one_sync()) return;
    CUTE_UNROLL
    for (int i = 0; i < C::kHeldBlocks * C::kBoxes; ++i) {
      auto prefetch = [&](const CUtensorMap& map) {
        cute::SM90_TMA_LOAD_2D::PREFETCH::copy(
            &map, work.head * C::kDim + i / C::kHeldBlocks * kBoxColumns,
            work.first + i % C::kHeldBlocks * kRows);
      };
      prefetch(maps_.held[0]);
      prefetch(maps_.held[1]);
      if (!C::kHoldsKeys) prefetch(maps_.out);
    }
  }

  __device__ __forceinline__ void load_held(const Work<C>& work) {
    held_phase_ ^= 1;
    CUTE_NO_UNROLL
    for (int block = 0; block < C::kHeldBlocks; ++block) {
      smem_.held_empty[block].wait(held_phase_);
      load_pair(smem_.held[block], smem_.held_full[block], maps_.held, work.first + block * kRows,
                work.head);
    }
  }

  __device__ __forceinline__ void fill_stage(int row, int head) {
    load_pair(smem_.stages[at_.stage], smem_.full[at_.stage], maps_.streamed, row, head);
    at_.advance();
  }

  // A sequence may start at any token, so its statistics are not aligned as TMA would need.
  __device__ __forceinline__ void stream_queries(int row, int head) {
    constexpr int kEach = (C::kStreamed + 31) / 32;
    const int lane = threadIdx.x % 32;
    float lse[kEach], delta[kEach];
    CUTE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int64_t at = int64_t(head) * p_.q.rows + min(row + 32 * i + lane, p_.q.rows - 1);
      lse[i] = __ldg(p_.lse + at);
      delta[i] = __ldg(p_.delta + at);
    }
    smem_.empty[at_.stage].wait(at_.phase ^ 1);
    CUTE_UNROLL
    for (int i = 0; i < kEach && 32 * i + lane < C::kStreamed; ++i) {
      smem_.statistics[at_.stage].log2_sum[32 * i + lane] = lse[i] * kLog2E;
      smem_.statistics[at_.stage].delta[32 * i + lane] = delta[i];
    }
    smem_.full[at_.stage].arrive();
    fill_stage(row, head);
  }

  const Backward& p_;
  const TensorMaps& maps_;
  SharedStorage<C>& smem_;
  const int group_;  // query heads to a key head
  Cursor<C> at_;
  uint32_t held_phase_ = 0;
};

}  // namespace fp8lora::attention
