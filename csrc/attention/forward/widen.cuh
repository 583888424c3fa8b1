// How the producers load a tile of an FP8 cache: through their registers, where 16 bytes become two
// chunks of a row. So few bytes are in flight that the tile should be in L2 by then.
#pragma once

#include "../fp8_cache.cuh"
#include "ring.cuh"

namespace fp8lora::attention::forward {

// `row` is as for `Producer::gather`, in `from` and in `scales` alike. The first loads are under
// way before `await_room()`.
//
// A warp takes one box of eight rows at a time. Eight lanes then store to all the banks.
template <class C, class AwaitRoom>
__device__ __forceinline__ void widen(uint8_t* tile, const uint8_t* from, const uint8_t* scales,
                                      uint32_t pitch, int row, AwaitRoom&& await_room) {
  constexpr int kBoxes = C::kDim / kBoxColumns, kQuarter = C::kKeys / 4;
  constexpr int kLoads = kQuarter / 8 * kBoxes;
  constexpr int kInFlight = cute::min(kLoads, C::kDecodes && C::kDim == 256 ? 8 : 4);
  const uint32_t thread = thread_index_anew(), own = thread % 32 / 4, piece = thread % 4;
  const uint64_t offset = uint64_t(uint32_t(max(row, 0))) * pitch;
  const uint64_t own_start = reinterpret_cast<uint64_t>(from + offset);
  const float scale = row < 0 ? 0.f : __ldcg(reinterpret_cast<const float*>(scales + offset));

  uint4 bytes[kInFlight];
  const uint4* source;
  auto start_load = [&](int i) {
    if (i % kBoxes == 0) {
      const uint64_t start = __shfl_sync(~0u, own_start, own + i / kBoxes * 8);
      source = reinterpret_cast<const uint4*>(start) + piece;
    }
    bytes[i % kInFlight] = __ldcg(source + i % kBoxes * 4);
  };
  CUTE_UNROLL
  for (int i = 0; i < kInFlight; ++i) start_load(i);
  await_room();

  const int first = swizzled<kRowBytes>(thread / 32 % 4 * kQuarter + own, 2 * piece);
  float own_scale;
  CUTE_UNROLL
  for (int i = 0; i < kLoads; ++i) {
    if (i % kBoxes == 0) own_scale = __shfl_sync(~0u, scale, own + i / kBoxes * 8);
    uint8_t* rows = tile + (i % kBoxes * C::kKeys + i / kBoxes * 8) * kRowBytes;
    const auto [a, b, c, d] = bytes[i % kInFlight];
    *reinterpret_cast<uint4*>(rows + first) = widened({a, b}, own_scale);
    *reinterpret_cast<uint4*>(rows + (first ^ 16)) = widened({c, d}, own_scale);
    if (i + kInFlight < kLoads) start_load(i + kInFlight);
  }
  cutlass::arch::fence_view_async_shared();
}

}  // namespace fp8lora::attention::forward
