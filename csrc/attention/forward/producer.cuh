// The warpgroup that loads. A tile whose keys follow one another in a matrix comes by TMA. Any
// other is gathered row by row: a sampler's pages, or the tile in which a prompt ends.
#pragma once

#include <cuda.h>

#include <cute/arch/copy_sm80.hpp>

#include "../../launch.cuh"
#include "ring.cuh"
#include "widen.cuh"

namespace fp8lora::attention::forward {

// 16 bytes, with an L2 policy.
__device__ __forceinline__ void copy_or_clear(uint32_t to, const uint8_t* from, bool copies,
                                              cute::TMA::CacheHintSm90 policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to),
      "l"(from), "r"(copies ? 16 : 0), "l"(uint64_t(policy)));
}

template <class C>
class Producer {
 public:
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

  // `maps` describes the keys and the values to TMA, or is null.
  __device__ Producer(const Keys& keys, const CUtensorMap* maps, Ring<C>& ring)
      : keys_(keys), maps_(maps), ring_(ring) {}

  // A block must not end before its copies do.
  __device__ __forceinline__ void finish() const { cute::cp_async_wait<0>(); }

  // `load_queries(barrier)` goes second, since it has to wait for the last work's last scores.
  template <class LoadQueries>
  __device__ __forceinline__ void load(const Band& band, int head, LoadQueries&& load_queries) {
    int position = band.first_tile<C>();
    if constexpr (kLooksAhead) {
      prefetch_tile(band, position, head);
      prefetch_tile(band, position + C::kKeys, head);
    }
    Place place = look_up(band, position);
    fill(kKey, place, head);
    ring_.queries_empty.wait(queries_phase_ ^= 1);
    load_queries(ring_.queries_full);
    CUTE_NO_UNROLL
    while ((position += C::kKeys) < band.end) {
      const Place next = look_up(band, position);
      if constexpr (kLooksAhead) prefetch_tile(band, position + C::kKeys, head);
      fill(kKey, next, head);
      fill(kValue, place, head);
      place = next;
    }
    fill(kValue, place, head);
  }

  // Into L2.
  __device__ __forceinline__ void prefetch_tile(const Band& band, int tile, int head) const {
    const int row = own_row(band, tile);
    if (row < 0) return;
    const int64_t offset = head * keys_.head_bytes + row * keys_.k.pitch;
    CUTE_UNROLL
    for (int byte = 0; byte < (C::kFp8 ? 1 : 2) * C::kDim; byte += kRowBytes) {
      prefetch(static_cast<const uint8_t*>(keys_.k.data) + offset + byte);
      prefetch(static_cast<const uint8_t*>(keys_.v.data) + offset + byte);
    }
    if (C::kFp8) prefetch(reinterpret_cast<const uint8_t*>(keys_.scales) + offset);
  }

  // Each warp copies a quarter of the tile. Lane i knows which `row` of `from` is that quarter's
  // i-th. A negative one stands for zeros.
  template <int rows>
  __device__ __forceinline__ static void gather(uint8_t* tile, Barrier& full, const uint8_t* from,
                                                uint32_t pitch, int row) {
    constexpr int kChunks = C::kValues / 8, kAtOnce = 32 / kChunks;
    const uint32_t thread = thread_index_anew(), lane = thread % 32, chunk = lane % kChunks;
    const uint32_t first = thread / 32 % 4 * (rows / 4);
    tile += chunk / 8 * rows * kRowBytes;
    from += 16 * chunk;
    // Unrolled whole, it would keep every offset in a register, and the producer has few.
    CUTE_NO_UNROLL
    for (int done = 0; done < rows / 4; done += 4 * kAtOnce) {
      const uint32_t own = done + lane / kChunks;
      // Given a policy and an address that has a uniform part, ptxas 13 emits an illegal
      // instruction.
      const uint32_t to = keep_in_register(cute::cast_smem_ptr_to_uint(tile) +
                                           swizzled<kRowBytes>(first + own, chunk % 8));
      CUTE_UNROLL
      for (int step = 0; step < 4 * kAtOnce; step += kAtOnce) {
        const int source = __shfl_sync(~0u, row, own + step);
        const uint8_t* start = from + uint64_t(uint32_t(max(source, 0))) * pitch;
        CUTE_UNROLL
        for (int byte = 0; byte < 2 * C::kDim; byte += 2 * C::kValues) {
          copy_or_clear((to ^ step % 8 * 16) + step * kRowBytes + rows * byte, start + byte,
                        source >= 0, kPolicy);
        }
      }
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
    cute::cp_async_fence();
  }

  // `tiles` tiles of `rows` rows each, from `row` on.
  template <int rows, int tiles = 1>
  __device__ __forceinline__ static void copy(uint8_t* to, Barrier& full, const CUtensorMap& map,
                                              int row, int head) {
    constexpr int kBoxes = C::kDim / kBoxColumns;
    if (is_leader()) {
      full.expect_transaction(tiles * rows * C::kDim * 2);
      CUTE_UNROLL
      for (int i = 0; i < tiles * kBoxes; ++i) {
        cute::SM90_TMA_LOAD_2D::copy(
            &map, reinterpret_cast<uint64_t*>(&full),
            uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), to + i * rows * kRowBytes,
            head * C::kDim + i % kBoxes * kBoxColumns, row + i / kBoxes * rows);
      }
    }
    __syncwarp();
    full.arrive();
  }

  __device__ __forceinline__ static bool is_leader() {
    return cutlass::canonical_warp_idx_sync() % 4 == 0 && cute::elect_one_sync();
  }

 private:
  enum Role { kKey, kValue };

  // Decoding reads a key about once, and prefill many times.
  static constexpr auto kPolicy =
      C::kDecodes ? cute::TMA::CacheHintSm90::EVICT_FIRST : cute::TMA::CacheHintSm90::EVICT_NORMAL;
  static constexpr bool kLooksAhead = C::kDecodes && C::kFp8;

  struct Place {
    int row;  // the tile's first if it is whole, or else this lane's for `gather`
    bool is_whole;
  };

  __device__ __forceinline__ int row_of(uint32_t key) const {
    if (!keys_.table) return key;
    const uint32_t page = key / keys_.page_size;
    return __ldg(keys_.table + page) * keys_.page_step +
           (key - page * keys_.page_size.value) * keys_.token_step;
  }

  __device__ __forceinline__ int own_row(const Band& band, int tile) const {
    constexpr int kQuarter = C::kKeys / 4;
    const int position = tile + threadIdx.x / 32 % 4 * kQuarter + threadIdx.x % kQuarter;
    return position >= band.first && position < band.end ? row_of(band.key_zero + position) : -1;
  }

  __device__ __forceinline__ Place look_up(const Band& band, int tile) const {
    if (maps_) {
      // A parent comes before its child, so rows only ever jump forward.
      const int others = min(C::kKeys, band.end - tile) - 1, first = row_of(band.key_zero + tile);
      if (__all_sync(~0u, row_of(band.key_zero + tile + others) == first + others))
        return {first, true};
    }
    return {own_row(band, tile), false};
  }

  __device__ __forceinline__ const uint8_t* start_of(const Matrix& matrix, int head) const {
    return static_cast<const uint8_t*>(matrix.data) + head * keys_.head_bytes;
  }

  __device__ __forceinline__ void fill(Role role, const Place& place, int head) {
    const Matrix& from = role == kKey ? keys_.k : keys_.v;
    uint8_t* tile = ring_.stages[at_.stage];
    auto await_room = [&] { ring_.empty[at_.stage].wait(at_.phase ^ 1); };
    if constexpr (C::kFp8) {
      const auto* scales = reinterpret_cast<const uint8_t*>(keys_.scales + role);
      widen<C>(tile, start_of(from, head), scales + head * keys_.head_bytes, from.pitch, place.row,
               await_room);
      ring_.full[at_.stage].arrive();
    } else if (await_room(); place.is_whole) {
      copy<C::kKeys>(tile, ring_.full[at_.stage], maps_[role], place.row, head);
    } else {
      gather<C::kKeys>(tile, ring_.full[at_.stage], start_of(from, head), from.pitch, place.row);
    }
    at_.advance();
  }

  const Keys& keys_;
  const CUtensorMap* const maps_;
  Ring<C>& ring_;
  Cursor<C> at_;
  uint32_t queries_phase_ = 0;
};

}  // namespace fp8lora::attention::forward
