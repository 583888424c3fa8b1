// One warp-specialized kernel for every GEMM: out^T = W x^T.
//
//   consumers   a warpgroup for each 64 of a tile's features: weight fragments, wgmma, epilogue
//   next warp   one thread loads the weight and x by TMA, then the adapter's `up` and `low`
//   last three  gather each stage's scales, in the modes that have any
//
//   full[s]     guards stages[s] and stage_scales[s] from the consumers: it waits for TMA's bytes
//               and for one scale warp
//   empty[s]    guards them from the producers: it waits for every consumer warp of every block
//               that the stage is multicast to
//   staged_output[w] and token_scales[w] belong to warpgroup w, behind named barrier w
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "epilogue.cuh"
#include "mainloop.cuh"
#include "producer.cuh"
#include "tokens_as_rows.cuh"

namespace fp8lora::gemm {

__device__ __forceinline__ void sync_sharers(const Params& p) {
  if (p.tile.multicast == 1) return;
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

template <class C, int tokens = C::kTokens>
__device__ __forceinline__ void compute_tile(const Params& p, const TensorMaps& maps,
                                             const Work& work, Ring<C>& ring) {
  if constexpr (C::kShrinks && tokens > 128) {
    constexpr int kFewer = tokens - C::kBoxTokens / 2;
    if (work.end - work.token <= kFewer) return compute_tile<C, kFewer>(p, maps, work, ring);
  }
  ScalesAndBias<C, tokens> scales_and_bias(p, work);
  Accumulator<tokens> sums = {};
  multiply<C, tokens>(sums, ring, work.stages);
  if (C::kNarrow && work.is_last) start_next_kernel();
  scales_and_bias.apply(sums, ring.smem);
  add_adapter<C, tokens>(sums, ring, work.adapter_stages, p.low.columns);
  store_with_tma<C, tokens>(sums, p, maps, work, ring.smem);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kNarrow ? 2 : 1)
    fp8lora_gemm(const __grid_constant__ Params p, const __grid_constant__ TensorMaps maps) {
  auto& smem = shared_storage<SharedStorage<C>>();
  const int warp = cutlass::canonical_warp_idx_sync();
  const bool overtakes = C::kNarrow && p.signal;

  if (threadIdx.x == 32 * C::kConsumerWarps) {
    cute::prefetch_tma_descriptor(&maps.weight);
    cute::prefetch_tma_descriptor(&maps.x);
    if (C::kNarrow && p.low.data) {
      cute::prefetch_tma_descriptor(&maps.up);
      cute::prefetch_tma_descriptor(&maps.low);
    }
    if (C::kNarrow) cute::prefetch_tma_descriptor(&maps.out);
    for (int stage = 0; stage < C::kStages; ++stage) {
      smem.full[stage].init(C::kStageScales > 0 ? 1 + 32 : 1);
      smem.empty[stage].init(C::kConsumerWarps * Ring<C>::arrivals(p));
    }
    cutlass::arch::fence_barrier_init();
    if (overtakes) Loader<C>(p, maps, smem).load_until_signal();
  }
  __syncthreads();
  sync_sharers(p);
  // Behind a narrow tile, the next GEMM starts to load its weight when this one has finished.
  if (!C::kNarrow) start_next_kernel();
  if (!overtakes) await_previous_kernel();

  if (warp >= C::kConsumerWarps) {
    if constexpr (!C::kNarrow) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == C::kConsumerWarps) {
      if (cute::elect_one_sync()) Loader<C>(p, maps, smem).load_tiles();
    } else if constexpr (C::kStageScales > 0) {
      load_scales<C>(p, smem, warp - C::kConsumerWarps - 1);
    }
    __syncwarp();
  } else {
    if constexpr (!C::kNarrow) cutlass::arch::warpgroup_reg_alloc<232>();
    Ring<C> ring(p, smem);
    for_each_tile<C>(p, [&](const Work& work) {
      if constexpr (C::kTokensAreRows) {
        TokensAsRows<C>(ring).compute(p, maps, work);
      } else {
        compute_tile<C>(p, maps, work, ring);
      }
    });
    cute::tma_store_wait<0>();
  }
  sync_sharers(p);  // no block may leave while another can still reach into its shared memory
}

}  // namespace fp8lora::gemm
