// A consumer warp's view of the ring of stages.
#pragma once

#include "../hopper/wgmma.cuh"
#include "fragments.cuh"
#include "scheduler.cuh"

namespace fp8lora::gemm {

template <class C>
class Ring {
 public:
  __device__ Ring(const Params& p, SharedStorage<C>& smem)
      : smem(smem),
        releases_(threadIdx.x % 32 < p.tile.multicast &&
                  !(kEveryLaneReleases && threadIdx.x % 32 == blockIdx.x % p.tile.multicast)) {}

  // At a stage's `empty`, for each consumer warp of a block.
  __device__ static int arrivals(const Params& p) {
    return p.tile.multicast + (kEveryLaneReleases ? 31 : 0);
  }

  // Waits for the next stage to be full, and returns its index.
  __device__ __forceinline__ int acquire() {
    const int stage = at_.stage;
    smem.full[stage].wait(at_.phase);
    at_.advance();
    return stage;
  }

  // Both blocks that share x must be done with a stage before either refills it.
  __device__ __forceinline__ void release(int stage) {
    if constexpr (kEveryLaneReleases) smem.empty[stage].arrive();
    __syncwarp();
    smem.empty[stage].arrive(release_rank_, releases_);
  }

  __device__ __forceinline__ const uint8_t* weight(int stage) const {
    return smem.stages[stage].weight;
  }

  // Describes x's tile to wgmma, at `step` along the depth.
  __device__ __forceinline__ Descriptor x(int stage, int step) const {
    return descriptor(smem.stages[stage].x[0]) + step / 4 * (C::kXBoxBytes / 16) + step % 4 * 2;
  }

  __device__ __forceinline__ const float* scales(int stage) const {
    return reinterpret_cast<const float*>(smem.stage_scales[stage]);
  }

  // Walks the adapter's stages; `issue(stage, step)` multiplies two steps, of 16 ranks each.
  template <class Sums, class Issue>
  __device__ __forceinline__ void for_adapter(Sums& sums, int stages, int rank, Issue&& issue) {
    CUTE_NO_UNROLL
    for (int first = 0; first < stages * kStageRanks; first += kStageRanks) {
      const int stage = acquire();
      CUTE_NO_UNROLL
      for (int step = 0; step < 4 && first + 16 * step < rank; step += 2) {
        pin(sums);
        issue(stage, step);
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<0>();
        pin(sums);
      }
      release(stage);
    }
  }

  SharedStorage<C>& smem;

 private:
  // One lane would do, but racecheck could then not see that the others have read their scales.
  static constexpr bool kEveryLaneReleases = C::kStageScales > 0;

  Cursor<C> at_;
  const bool releases_;
  const uint32_t release_rank_ = threadIdx.x % 32;
};

}  // namespace fp8lora::gemm
