// The consumer warpgroups' loops over the depth and over the adapter's ranks.
#pragma once

#include "scheduler.cuh"
#include "wgmma.cuh"

namespace fp8lora::gemm {

template <class C>
class Mainloop {
 public:
  using Sums = Accumulator<C::kTokens>;

  __device__ Mainloop(const Params& p, SharedStorage<C>& smem)
      : smem_(smem),
        releases_(threadIdx.x % 32 < p.tile.multicast),
        release_rank_(first_multicast_rank(p) + threadIdx.x % 32) {}

  __device__ __forceinline__ void multiply(Sums& sums, int steps) {
    CUTE_UNROLL
    for (float& sum : sums) sum = 0;
    if constexpr (C::kMode == Mode::kBlock) {
      multiply_by_blocks(sums, steps);
    } else {
      multiply_directly(sums, steps);
    }
  }

  // sums += up @ low^T, in bf16 steps on the same accumulators, so the output is written once.
  __device__ __forceinline__ void add_adapter(Sums& sums, int steps, int rank) {
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step, at_.advance()) {
      const uint64_t low = wait_for_stage();
      const int pairs = rank - step * kStageRanks > kStageRanks / 2 ? 2 : 1;
      CUTE_NO_UNROLL
      for (int pair = 0; pair < pairs; ++pair) {
        Fragment a[2];
        load_plain<C>(smem_.stages[at_.stage].weight, 2 * pair, a[0]);
        load_plain<C>(smem_.stages[at_.stage].weight, 2 * pair + 1, a[1]);
        pin(sums);
        issue_pair<cute::bfloat16_t>(sums, a, low + 4 * pair);
        cute::warpgroup_wait<0>();
        pin(sums);
      }
      release(at_.stage);
    }
  }

 private:
  using Element = typename C::Element;
  static constexpr int kPairs = 2 * C::kXBoxes;  // pairs of wgmma steps in a stage

  __device__ __forceinline__ uint64_t wait_for_stage() {
    smem_.full[at_.stage].wait(at_.phase);
    return descriptor(smem_.stages[at_.stage].x[0]);
  }

  // Both blocks that share x must be done with a stage before either refills it.
  __device__ __forceinline__ void release(int stage) {
    __syncwarp();
    smem_.empty[stage].arrive(release_rank_, releases_);
  }

  template <class T>
  __device__ __forceinline__ static void issue_pair(Sums& sums, Fragment (&a)[2], uint64_t b) {
    pin(a);
    cute::warpgroup_arrive();
    wgmma<T>(sums, a[0], b);
    wgmma<T>(sums, a[1], b + 2);
    cute::warpgroup_commit_batch();
  }

  // One pair of wgmmas is always in flight, while the next pair's fragments are being made.
  __device__ __forceinline__ void multiply_directly(Sums& sums, int steps) {
    Fragment a[2][2];
    int previous = 0;
    pin(sums);
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step, at_.advance()) {
      const uint64_t x = wait_for_stage();
      CUTE_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        load_weight<C>(smem_, at_.stage, pair, a[pair % 2]);
        issue_pair<Element>(sums, a[pair % 2], x + pair / 2 * (C::kXBoxBytes / 16) + pair % 2 * 4);
        cute::warpgroup_wait<1>();
        if (pair == 0 && step > 0) release(previous);
      }
      previous = at_.stage;
    }
    cute::warpgroup_wait<0>();
    pin(sums);
    release(previous);
  }

  // Each stage's product is scaled into `sums` a slice of tokens at a time, while the tensor
  // cores work on the next slice.
  __device__ __forceinline__ void multiply_by_blocks(Sums& sums, int steps) {
    constexpr bool kWide = C::kVariant & 2;
    constexpr int kSlice = std::min(C::kTokens, kWide ? 128 : 64), kSlices = C::kTokens / kSlice;
    CUTE_NO_UNROLL
    for (int step = 0; step < steps; ++step, at_.advance()) {
      const uint64_t x = wait_for_stage();
      const auto* scales = reinterpret_cast<const float*>(smem_.stage_scales[at_.stage]);
      const float block_scale = scales[0];
      Fragment a[2][2];
      load_weight<C>(smem_, at_.stage, 0, a[0]);
      load_weight<C>(smem_, at_.stage, 1, a[1]);
      pin(a);
      Accumulator<kSlice> products[2];

      auto start = [&](int slice) {
        cute::warpgroup_arrive();
        CUTE_UNROLL
        for (int k = 0; k < 4; ++k) {
          wgmma<Element>(products[kWide ? 0 : slice % 2], a[k / 2][k % 2],
                         x + slice * (kSlice * kRowBytes / 16) + 2 * k, k > 0);
        }
        cute::warpgroup_commit_batch();
      };
      if (!kWide) start(0);
      CUTE_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        if (kWide) start(slice);
        if (!kWide && slice + 1 < kSlices) {
          start(slice + 1);
          cute::warpgroup_wait<1>();
        } else {
          cute::warpgroup_wait<0>();
        }
        auto& product = products[kWide ? 0 : slice % 2];
        pin(product);
        CUTE_UNROLL
        for (int j = 0; j < kSlice / 8; ++j) {
          const int group = slice * (kSlice / 8) + j;
          float2 scale = {block_scale, block_scale};
          if constexpr (!C::kBackward) {
            scale = reinterpret_cast<const float2*>(scales)[4 * group + threadIdx.x % 4];
          }
          CUTE_UNROLL
          for (int i = 0; i < 4; ++i) {
            sums[4 * group + i] += product[4 * j + i] * (i % 2 ? scale.y : scale.x);
            cute::warpgroup_fence_operand(sums[4 * group + i]);
          }
        }
      }
      release(at_.stage);
    }
  }

  SharedStorage<C>& smem_;
  Cursor<C> at_;
  const bool releases_;
  const uint32_t release_rank_;
};

}  // namespace fp8lora::gemm
