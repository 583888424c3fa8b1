// The warpgroup that loads. A tile whose keys follow one another in a matrix comes by TMA. Any
// other is gathered row by row: a sampler's pages, or the tile in which a prompt ends.
#pragma once

#include <cuda.h>

#include "../../launch.cuh"
#include "ring.cuh"
#include "widen.cuh"

namespace fp8lora::attention::forward {

template <class C>
class Producer {
 public:
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

  // `maps` describes the keys and the values to TMA, or is null.
  __device__ Producer(const Keys& keys, const CUtensorMap* maps, Ring<C>& ring)
      : keys_(keys), maps_(maps), ring_(ring) {}

  // A block must not end before its copies do.
  __device__ __forceinline__ void finish() {
    cute::cp_async_wait<0>();
    if constexpr (C::kFp8) {
      CUTE_NO_UNROLL
      while (narrow_ > 0) widen_oldest();
    }
  }

  // `load_queries(barrier)` goes second, since it has to wait for the last work's last scores.
  template <class LoadQueries>
  __device__ __forceinline__ void load(const Band& band, int head, LoadQueries&& load_queries) {
    int position = band.first_tile<C>();
    Place values = look_up(band, position), keys = look_up(band, position + C::kKeys);
    fill(kKey, values, head, reaches(band, position, 1));
    ring_.queries_empty.wait(queries_phase_ ^= 1);
    load_queries(ring_.queries_full);
    CUTE_NO_UNROLL
    do {
      position += C::kKeys;
      const Place later = look_up(band, position + C::kKeys);
      // Copies of the widening would crowd the instruction cache.
#pragma unroll(C::kFp8 ? 1 : 2)
      for (int role = kKey; role <= kValue; ++role) {
        if (role == kKey && position >= band.end) continue;
        const Place place{role ? values.page : keys.page, role ? values.token : keys.token};
        fill(Role(role), place, head, reaches(band, position - role * C::kKeys, 1));
      }
      values = keys, keys = later;
    } while (position < band.end);
  }

  // Into L2.
  __device__ __forceinline__ void prefetch_tile(const Band& band, int tile, int head) const {
    const Place place = own_place(band, tile);
    if (place.page < 0) return;
    const int64_t offset = head * keys_.head_bytes + row_of(place) * keys_.k.pitch;
    CUTE_UNROLL
    for (int byte = 0; byte < (C::kFp8 ? 1 : 2) * C::kDim; byte += kRowBytes) {
      prefetch(static_cast<const uint8_t*>(keys_.k.data) + offset + byte);
      prefetch(static_cast<const uint8_t*>(keys_.v.data) + offset + byte);
    }
    if (C::kFp8) prefetch(scales_of(place, head));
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
      const uint32_t to = copy_target(tile + swizzled<kRowBytes>(first + own, chunk % 8));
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
  // Tiles that may stay narrow while the producers wait. The consumers free a stage only when they
  // have the next one too, and the queries only when they have all but a work's last values.
  static constexpr int kMostNarrow = cute::min(C::kStages - 2, 2);

  // Of a whole tile's first key, or else of this lane's for `gather`. It is looked up a tile ahead,
  // and nothing is computed from it until then, so the table's latency is hidden.
  struct Place {
    int page;   // negative for zeros
    int token;  // or `kWhole`
  };
  static constexpr int kWhole = -1;

  __device__ __forceinline__ Place place_of(uint32_t key) const {
    if (!keys_.table) return {int(key)};
    const uint32_t entry = key / keys_.page_size;
    return {__ldg(keys_.table + entry), int(key - entry * keys_.page_size.value)};
  }

  __device__ __forceinline__ int row_of(const Place& place) const {
    return place.page < 0 ? -1 : place.page * keys_.page_step + place.token * keys_.token_step;
  }

  __device__ __forceinline__ static int own_position(int tile) {
    constexpr int kQuarter = C::kKeys / 4;
    return tile + threadIdx.x / 32 % 4 * kQuarter + threadIdx.x % kQuarter;
  }

  // Whether the band has any of the `run` keys around this lane's.
  __device__ __forceinline__ static bool reaches(const Band& band, int tile, int run) {
    return (own_position(tile) | (run - 1)) >= band.first && (own_position(tile) & -run) < band.end;
  }

  __device__ __forceinline__ Place own_place(const Band& band, int tile) const {
    if (!reaches(band, tile, C::kFp8 ? kFp8Run : 1)) return {-1};
    return place_of(band.key_zero + own_position(tile));
  }

  __device__ __forceinline__ Place look_up(const Band& band, int tile) const {
    if (maps_ && tile < band.end) {
      // A parent comes before its child, so rows only ever jump forward.
      const int others = min(C::kKeys, band.end - tile) - 1, key = band.key_zero + tile;
      const int first = place_of(key).page;
      if (__all_sync(~0u, place_of(key + others).page == first + others)) return {first, kWhole};
    }
    return own_place(band, tile);
  }

  __device__ __forceinline__ const float* scales_of(const Place& place, int head) const {
    const uint32_t page_row = max(place.page, 0) * keys_.page_step;
    const int64_t bytes = head * keys_.head_bytes + page_row * keys_.k.pitch;
    return keys_.scales + bytes / 4 + 2 * place.token;
  }

  __device__ __forceinline__ const uint8_t* start_of(const Matrix& matrix, int head) const {
    return static_cast<const uint8_t*>(matrix.data) + head * keys_.head_bytes;
  }

  __device__ __forceinline__ void fill(Role role, Place place, int head, bool is_seen) {
    const Matrix& from = role == kKey ? keys_.k : keys_.v;
    uint8_t* tile = ring_.stages[at_.stage];
    ring_.empty[at_.stage].wait(at_.phase ^ 1);
    if constexpr (C::kFp8) {
      const float* scale = scales_of(place, head) + role;
      NarrowTile<C>(tile).gather(start_of(from, head), from.pitch, row_of(place), scale, is_seen,
                                 kPolicy);
    } else if (!C::kDecodes && place.token == kWhole) {
      copy<C::kKeys>(tile, ring_.full[at_.stage], maps_[role], place.page, head);
    } else {
      gather<C::kKeys>(tile, ring_.full[at_.stage], start_of(from, head), from.pitch,
                       row_of(place));
    }
    at_.advance();
    if constexpr (C::kFp8) {
      cute::cp_async_wait<kMostNarrow>();
      if (++narrow_ > kMostNarrow) widen_oldest();
    }
  }

  __device__ __forceinline__ void widen_oldest() {
    const int stage = at_.stage - narrow_ + (at_.stage < narrow_ ? C::kStages : 0);
    NarrowTile<C>(ring_.stages[stage]).widen();
    --narrow_;
    ring_.full[stage].arrive();
  }

  const Keys& keys_;
  const CUtensorMap* const maps_;
  Ring<C>& ring_;
  Cursor<C> at_;
  uint32_t queries_phase_ = 0;
  int narrow_ = 0;  // tiles of an FP8 cache that are asked for, and not yet widened
};

}  // namespace fp8lora::attention::forward
