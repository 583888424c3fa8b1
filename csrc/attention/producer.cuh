// The warp that loads: a tile's own rows once, then the rows that they meet, stage by stage.
#pragma once

#include "config.cuh"

namespace fp8lora::attention {

template <class C>
class Producer {
 public:
  __device__ Producer(const Params& p, const TensorMaps& maps, SharedStorage<C>& smem)
      : p_(p), maps_(maps), smem_(smem), group_(p.heads / p.kv_heads) {}

  __device__ __forceinline__ void load(const Work<C>& work) {
    load_held(work);
    if constexpr (C::kHoldsKeys) {
      CUTE_NO_UNROLL
      for (int step = 0; step < work.steps; ++step) {
        CUTE_NO_UNROLL
        for (int i = 0; i < group_; ++i)
          stream_queries(work.streamed_row(step), work.head * group_ + i);
      }
    } else {
      smem_.empty[at_.stage].wait(at_.phase ^ 1);
      fill_stage(maps_.out, work.first, maps_.out, work.first + kRows, work.head);
      const int kv_head = work.head / group_;
      CUTE_NO_UNROLL
      for (int step = 0; step < work.steps; ++step) {
        const int row = work.streamed_row(step);
        smem_.empty[at_.stage].wait(at_.phase ^ 1);
        fill_stage(maps_.streamed[0], row, maps_.streamed[1], row, kv_head);
      }
    }
  }

 private:
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

  __device__ __forceinline__ static void copy(const CUtensorMap& map, Barrier& full, uint8_t* to,
                                              int row, int head) {
    CUTE_UNROLL
    for (int box = 0; box < C::kBoxes; ++box) {
      cute::SM90_TMA_LOAD_2D::copy(&map, reinterpret_cast<uint64_t*>(&full),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   to + box * kBoxBytes, head * C::kDim + box * kBoxColumns, row);
    }
  }

  __device__ __forceinline__ void load_held(const Work<C>& work) {
    smem_.held_empty.wait(held_phase_ ^= 1);
    __syncwarp();
    if (cute::elect_one_sync()) {
      smem_.held_full.arrive_and_expect_tx(sizeof(smem_.held));
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        copy(maps_.held[i % 2], smem_.held_full, smem_.held[i / 2][i % 2],
             work.first + i / 2 * kRows, work.head);
      }
    }
  }

  __device__ __forceinline__ void fill_stage(const CUtensorMap& first, int first_row,
                                             const CUtensorMap& second, int second_row, int head) {
    __syncwarp();
    if (cute::elect_one_sync()) {
      Barrier& full = smem_.full[at_.stage];
      full.arrive_and_expect_tx(sizeof(smem_.stages[0]));
      copy(first, full, smem_.stages[at_.stage][0], first_row, head);
      copy(second, full, smem_.stages[at_.stage][1], second_row, head);
    }
    at_.advance();
  }

  // A sequence may start at any token, so its statistics are not aligned as TMA would need.
  __device__ __forceinline__ void stream_queries(int row, int head) {
    const int lane = threadIdx.x % 32;
    float lse[2], delta[2];
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t at = int64_t(head) * p_.q.rows + min(row + 32 * i + lane, p_.q.rows - 1);
      lse[i] = __ldg(p_.lse + at);
      delta[i] = __ldg(p_.delta + at);
    }
    smem_.empty[at_.stage].wait(at_.phase ^ 1);
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      smem_.statistics[at_.stage].log2_sum[32 * i + lane] = lse[i] * kLog2E;
      smem_.statistics[at_.stage].delta[32 * i + lane] = delta[i];
    }
    fill_stage(maps_.streamed[0], row, maps_.streamed[1], row, head);
  }

  const Params& p_;
  const TensorMaps& maps_;
  SharedStorage<C>& smem_;
  const int group_;  // query heads to a key head
  Cursor<C> at_;
  uint32_t held_phase_ = 0;
};

}  // namespace fp8lora::attention
