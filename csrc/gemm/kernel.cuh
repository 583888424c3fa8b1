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

namespace fp8lora::gemm {

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerSm)
    fp8lora_gemm(const __grid_constant__ Params p, const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& smem = *reinterpret_cast<SharedStorage<C>*>(shared_bytes);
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
    Mainloop<C> mainloop(p, smem);
    for_each_tile<C>(p, [&](const Work& work) {
      ScalesAndBias<C> scales_and_bias(p, work);
      Accumulator<C::kTokens> sums;
      mainloop.multiply(sums, work.last_step - work.first_step);
      scales_and_bias.apply(sums, smem);
      mainloop.add_adapter(sums, work.adapter_steps, p.low.columns);
      if constexpr (C::kPersistent) {
        store_with_tma<C>(sums, maps, work, smem);
      } else {
        reduce_and_store<C>(sums, p, work, smem);
      }
    });
    if constexpr (C::kPersistent) cute::tma_store_wait<0>();
  }
  // No block may leave while another can still reach into its shared memory.
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

}  // namespace fp8lora::gemm
