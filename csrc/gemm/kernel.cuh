// One warp-specialized kernel for every GEMM: out^T = W x^T, a tile being 128 features wide.
//
//   warps 0-7   two consumer warpgroups, 64 features each: weight fragments, wgmma, epilogue
//   warp  8     one thread loads the weight and x by TMA, then the adapter's `up` and `low`
//   warps 9-11  gather each stage's scales, in the modes that have any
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

template <class C>
__device__ __forceinline__ void compute_tile(const Params& p, const TensorMaps& maps,
                                             const Work& work, Ring<C>& ring) {
  ScalesAndBias<C> scales_and_bias(p, work);
  Accumulator<C::kTokens> sums = {};
  multiply<C>(sums, ring, work.last_stage - work.first_stage);
  scales_and_bias.apply(sums, ring.smem);
  add_adapter<C>(sums, ring, work.adapter_stages, p.low.columns);
  if constexpr (C::kPersistent) {
    store_with_tma<C>(sums, maps, work, ring.smem);
  } else {
    reduce_and_store<C>(sums, p, work, ring.smem);
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm)
    fp8lora_gemm(const __grid_constant__ Params p, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  // Through a shuffle, or ptxas would read the block's address from a special register each stage.
  const uint32_t address = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared_bytes), 0);
  auto& smem = *static_cast<SharedStorage<C>*>(__cvta_shared_to_generic(address));
  const int warp = cutlass::canonical_warp_idx_sync();

  if (threadIdx.x == kConsumerThreads) {
    cute::prefetch_tma_descriptor(&maps.weight);
    cute::prefetch_tma_descriptor(&maps.x);
    for (int stage = 0; stage < C::kStages; ++stage) {
      smem.full[stage].init(C::kStageScales > 0 ? 2 : 1);
      smem.empty[stage].init(kConsumerWarps * p.tile.multicast);
    }
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  if (p.tile.multicast > 1) {
    cute::cluster_arrive_relaxed();
    cute::cluster_wait();
  }

  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<C::kProducerRegisters>();
    if (warp == kConsumerWarps) {
      if (cute::elect_one_sync()) load_tiles<C>(p, maps, smem);
    } else if constexpr (C::kStageScales > 0) {
      load_scales<C>(p, smem, warp - kConsumerWarps - 1);
    }
    __syncwarp();
    if constexpr (!C::kPersistent) cute::cluster_sync();  // the one in `reduce_and_store`
  } else {
    cutlass::arch::warpgroup_reg_alloc<C::kConsumerRegisters>();
    Ring<C> ring(p, smem);
    for_each_tile<C>(p, [&](const Work& work) {
      if constexpr (C::kTokensAreRows) {
        TokensAsRows<C>(ring).compute(p, maps, work);
      } else {
        compute_tile<C>(p, maps, work, ring);
      }
    });
    if constexpr (C::kPersistent) cute::tma_store_wait<0>();
  }
  // No block may leave while another can still reach into its shared memory.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

}  // namespace fp8lora::gemm
