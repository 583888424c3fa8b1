// How the producers load a tile of an FP8 cache. Its bytes land in the stage that they will fill,
// and are widened there, while the next tile's are on their way.
//
// Sixteen bytes become two chunks of a row, and land in one of those two. So a thread overwrites
// only what it copied itself, and waits for no other.
//
// The stage is thus full one tile late. That cannot hang in a ring of three or more, since the
// consumers release a tile once they have the one after it.
#pragma once

#include "../fp8_cache.cuh"
#include "ring.cuh"

namespace fp8lora::attention::forward {

template <class C>
class Widener {
 public:
  static_assert(C::kStages >= 3);

  // `row` is as for `Producer::gather`, in `from` and in `scales` alike.
  __device__ __forceinline__ void load(Ring<C>& ring, int stage, const uint8_t* from,
                                       const uint8_t* scales, uint32_t pitch, int row) {
    const auto* own_scale = reinterpret_cast<const float*>(scales + uint64_t(max(row, 0)) * pitch);
    const float scale = row < 0 ? 0.f : __ldcg(own_scale);
    for_each_piece([&](int own, int piece, int landing) {
      const int source = __shfl_sync(~0u, row, own);
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
          reinterpret_cast<const uint4*>(from + uint64_t(max(source, 0)) * pitch)[piece],
          *reinterpret_cast<uint4*>(ring.stages[stage] + landing), source >= 0);
    });
    cute::cp_async_fence();
    cute::cp_async_wait<1>();
    hand_over(ring);
    stage_ = stage;
    scale_ = scale;
  }

  // The last tile that was loaded, whose bytes must be in.
  __device__ __forceinline__ void hand_over(Ring<C>& ring) const {
    if (stage_ < 0) return;
    uint8_t* tile = ring.stages[stage_];
    for_each_piece([&](int own, int piece, int landing) {
      const float scale = __shfl_sync(~0u, scale_, own);
      const uint4 bytes = *reinterpret_cast<const uint4*>(tile + landing);
      const uint2 first{bytes.x, bytes.y}, second{bytes.z, bytes.w};
      const bool swaps = lands_second(piece);
      *reinterpret_cast<uint4*>(tile + landing) = widened(swaps ? second : first, scale);
      *reinterpret_cast<uint4*>(tile + (landing ^ 16)) = widened(swaps ? first : second, scale);
    });
    cutlass::arch::fence_view_async_shared();
    ring.full[stage_].arrive();
  }

 private:
  // In every other box, so that eight lanes use all the banks.
  __device__ __forceinline__ static bool lands_second(int piece) { return piece / 4 % 2; }

  // Calls body(row of this warp's quarter, its piece of 16 bytes, where that lands in the tile).
  template <class Body>
  __device__ __forceinline__ static void for_each_piece(Body&& body) {
    constexpr int kPieces = C::kDim / 16, kAtOnce = 32 / kPieces, kQuarter = C::kKeys / 4;
    const uint32_t thread = thread_index_anew(), lane = thread % 32, piece = lane % kPieces;
    const uint32_t first = thread / 32 % 4 * kQuarter, chunk = piece % 4 * 2 + lands_second(piece);
#pragma unroll 2
    for (int done = 0; done < kQuarter; done += kAtOnce) {
      const uint32_t own = done + lane / kPieces;
      body(own, piece, piece / 4 * C::kKeys * kRowBytes + swizzled<kRowBytes>(first + own, chunk));
    }
  }

  int stage_ = -1;
  float scale_ = 0.f;  // of this lane's row
};

}  // namespace fp8lora::attention::forward
