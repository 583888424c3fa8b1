// How the producers load a tile of an FP8 cache. Its bytes land in the stage that they will fill as
// bf16, and the warp that asked for them later widens them in place. So whole tiles are in flight,
// at no cost in registers or shared memory.
//
// A row's bytes for two boxes land in the first of those. They must stay side by side, or each 16
// would be a request of its own to L2.
#pragma once

#include "../fp8_cache.cuh"
#include "ring.cuh"

namespace fp8lora::attention::forward {

// A warp has a quarter of the rows. Lane i knows where that quarter's i-th is in the cache.
template <class C>
class NarrowTile {
 public:
  __device__ __forceinline__ explicit NarrowTile(uint8_t* tile)
      : quarter_(tile + thread_ / 32 % 4 * kQuarter * kRowBytes) {}

  // `row` is as for `Producer::gather`. An unseen one's bytes may be anything: its scale is zero.
  __device__ __forceinline__ void gather(const uint8_t* from, uint32_t pitch, int row,
                                         const float* scale, bool is_seen,
                                         cute::TMA::CacheHintSm90 policy) const {
    constexpr int kLanes = kBoxes > 1 ? 8 : 4, kAtOnce = 32 / kLanes;
    constexpr int kRun = cute::min(kFp8Run, kQuarter), kTokenBytes = 2 * C::kDim;
    using CopyScale = cute::SM80_CP_ASYNC_CACHEALWAYS_ZFILL<float>;
    if (lane_ < kQuarter) CopyScale::copy(*scale, own_scale(), is_seen);
    const uint32_t own = lane_ / kLanes, chunk = lane_ % kLanes;
    const uint32_t to = copy_target(quarter_ + landing(own, chunk));
    from += own * kTokenBytes + 16 * chunk;
    CUTE_UNROLL
    for (int run = 0; run < kQuarter; run += kRun) {
      const int source = __shfl_sync(~0u, row, run);
      const uint8_t* start = from + uint64_t(uint32_t(max(source, 0))) * pitch;
      CUTE_UNROLL
      for (int first = 0; first < kRun; first += kAtOnce) {
        CUTE_UNROLL
        for (int box = 0; box < kBoxes; box += 2) {
          copy_or_clear(to + distance(run + first, box),
                        start + first * kTokenBytes + box * kBoxColumns, source >= 0, policy);
        }
      }
    }
    cute::cp_async_fence();
  }

  // Once this thread's copies have landed.
  __device__ __forceinline__ void widen() const {
    const float scale = lane_ < kQuarter ? own_scale() : 0.f;
    __syncwarp();
    if (kHurries && __all_sync(~0u, scale < 256.f)) {
      widen_by(scale * kRestore);
    } else {
      widen_by(scale, kRestore);
    }
    cutlass::arch::fence_view_async_shared();
  }

 private:
  static constexpr int kBoxes = C::kDim / kBoxColumns, kQuarter = C::kKeys / 4;
  // Decoding waits for these warps. Prefill does not, and leaves them no registers to spare.
  static constexpr bool kHurries = C::kDecodes;

  // It takes one box of eight rows at a time, so that eight lanes reach all the banks.
  template <class... Common>
  __device__ __forceinline__ void widen_by(float scale, Common... common) const {
    constexpr int kSteps = kQuarter / 8 * kBoxes;
    const uint32_t own = lane_ / 4, piece = lane_ % 4;
    auto chunk = [&](int offset, int step, int box) -> uint4& {
      return *reinterpret_cast<uint4*>(quarter_ + offset + distance(step / kBoxes * 8, box));
    };
    auto narrow = [&](int step) {
      const int box = step % kBoxes;
      return chunk(landing(own, piece) ^ box % 2 * 64, step, box & ~1);
    };
    uint4 ahead[2] = {narrow(0), narrow(1)};
    float of_row;
    CUTE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step % kBoxes == 0) of_row = __shfl_sync(~0u, scale, step / kBoxes * 8 + own);
      if (!kHurries && step > 0 && step % 2 == 0) {
        ahead[0] = narrow(step), ahead[1] = narrow(step + 1);
      }
      if (step % 2 == 0) __syncwarp();
      const auto [a, b, c, d] = ahead[step % 2];
      if (kHurries && step + 2 < kSteps) ahead[step % 2] = narrow(step + 2);
      const int first = swizzled<kRowBytes>(own, 2 * piece);
      chunk(first, step, step % kBoxes) = widened({a, b}, common..., of_row);
      chunk(first ^ 16, step, step % kBoxes) = widened({c, d}, common..., of_row);
    }
  }

  __device__ static constexpr int distance(int row, int box) {
    return (box * C::kKeys + row) * kRowBytes;
  }
  // Odd rows have their halves swapped.
  __device__ __forceinline__ static int landing(int row, int chunk) {
    return row * kRowBytes + 16 * (chunk ^ row % 2 * 4);
  }
  // In two halves of rows in which nothing else lands.
  __device__ __forceinline__ float& own_scale() const {
    return reinterpret_cast<float*>(quarter_ + distance(0, kBoxes > 1) + 64)[lane_];
  }

  const uint32_t thread_ = thread_index_anew(), lane_ = thread_ % 32;
  uint8_t* const quarter_;
};

}  // namespace fp8lora::attention::forward
