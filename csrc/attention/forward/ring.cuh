// The forward's thread block: one or two consumer warpgroups of 64 queries each, and then a
// producer warpgroup. Tiles of keys and of values share a ring, in the order in which they are
// multiplied: K0, K1, V0, K2, V1, ... and the last V.
//
// The sums of a head of 512 outgrow a warpgroup's registers. Both consumers then take the same
// queries, and each one part of the values' columns.
//
//   full[s]          guards stages[s] from the consumers, until every producer's bytes are in
//   empty[s]         guards it from the producers, until every consumer warp is done
//   queries_full, queries_empty   do the same for `queries`
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm80.hpp>

#include "../blocks.cuh"
#include "../params.h"

namespace fp8lora::attention::forward {

template <int dim, bool decodes, int stages, bool fp8>
struct Config {
  static constexpr int kDim = dim, kStages = stages;
  static constexpr int kKeys = dim > 128 ? 16384 / dim : 128;  // in a tile: part of the rounding
  static constexpr int kParts = dim > 256 ? 2 : 1, kValues = dim / kParts;
  static constexpr int kQueryBlocks = decodes ? 1 : 2 / kParts;
  static constexpr int kConsumers = kQueryBlocks * kParts, kThreads = 128 * (kConsumers + 1);
  static constexpr bool kDecodes = decodes;
  static constexpr bool kFp8 = fp8;  // the cache. The ring holds bf16 either way

  // A consumer's block of queries, and its part of their values.
  __device__ __forceinline__ static int own_block() {
    return kConsumers == 1 ? 0 : warpgroup_anew() / kParts;
  }
  __device__ __forceinline__ static int own_part() { return kParts == 1 ? 0 : warpgroup_anew(); }
};

// Calls body(dim, fp8) with constants.
template <class Body>
void with_keys(const Forward& p, Body&& body) {
  with_head_dim<512>(p.dim, [&](auto dim) {
    p.keys.scales ? body(dim, std::true_type()) : body(dim, std::false_type());
  });
}

template <class C>
struct Ring {
  uint8_t queries[C::kQueryBlocks][kRows * C::kDim * 2];
  uint8_t stages[C::kStages][C::kKeys * C::kDim * 2];
  cutlass::arch::ClusterTransactionBarrier queries_full, full[C::kStages];
  cutlass::arch::ClusterBarrier queries_empty, empty[C::kStages];

  // The whole block must call it.
  __device__ __forceinline__ void start() {
    if (threadIdx.x == 0) {
      queries_full.init(128);
      queries_empty.init(4 * C::kConsumers);
      for (int stage = 0; stage < C::kStages; ++stage) {
        full[stage].init(128);
        empty[stage].init(4 * C::kConsumers);
      }
      cutlass::arch::fence_barrier_init();
    }
    __syncthreads();
  }
};

// The keys that a block's queries see between them, by position. Their pages are in use, and any
// other may have been freed, and hold NaN.
struct Band {
  int key_zero;  // the number of the key at position 0
  int first, end;

  // An empty band still has one tile.
  template <class C>
  __device__ __forceinline__ int first_tile() const {
    return first & -C::kKeys;
  }
};

// Given a policy and an address that has a uniform part, ptxas 13 emits an illegal instruction.
__device__ __forceinline__ uint32_t copy_target(const uint8_t* to) {
  return keep_in_register(cute::cast_smem_ptr_to_uint(to));
}

// 16 bytes, with an L2 policy.
__device__ __forceinline__ void copy_or_clear(uint32_t to, const uint8_t* from, bool copies,
                                              cute::TMA::CacheHintSm90 policy) {
  asm volatile(
      "{ .reg .pred clears; setp.eq.s32 clears, %2, 0;"
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, clears, %3; }" ::"r"(to),
      "l"(from), "r"(int(copies)), "l"(uint64_t(policy)));
}

}  // namespace fp8lora::attention::forward
