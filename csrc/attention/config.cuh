// The shape of the backward's two kernels, their shared memory, and the work of one tile.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include "../hopper/wgmma.cuh"
#include "params.h"

namespace fp8lora::attention {

constexpr int kRows = 64;  // that one warpgroup holds, and that one stage streams
constexpr int kConsumerWarps = 8;
constexpr int kThreads = 32 * kConsumerWarps + 128;
constexpr int kBoxColumns = kRowBytes / 2, kBoxBytes = kRows * kRowBytes;
constexpr float kLog2E = 1.4426950408889634f;

enum class Holds { kQueries, kKeys };

template <Holds holds, int dim>
struct Config {
  static constexpr bool kHoldsKeys = holds == Holds::kKeys;
  static constexpr int kDim = dim, kBoxes = dim / kBoxColumns;
  static constexpr int kStages = 8 / kBoxes;
};

template <class C>
struct SharedStorage {
  // 64 rows of one head: of Q and dO, or of K and V.
  using Pair = uint8_t[2][C::kBoxes * kBoxBytes];
  struct Statistics {
    float log2_sum[kRows], delta[kRows];
  };

  Pair held[2];  // by warpgroup
  Pair stages[C::kStages];
  uint8_t staged_output[kConsumerWarps][16 * kRowBytes];
  Statistics statistics[C::kStages];  // of a stage's queries
  cutlass::arch::ClusterTransactionBarrier held_full, full[C::kStages];
  cutlass::arch::ClusterBarrier held_empty, empty[C::kStages];
};

struct TensorMaps {
  CUtensorMap held[2], streamed[2], out;
};

// One head of one tile. A held row meets a band of streamed rows: `window` of them, from
// `band_start(row)` on, less those outside the sequence.
template <class C>
class Work {
 public:
  __device__ __forceinline__ Work(const Params& p, const Tile& tile, int head)
      : first(tile.first),
        end(tile.end),
        head(head),
        window_(p.window),
        other_end_(tile.other_end) {
    // A sequence's last query and its last key are the same token.
    offset_ = tile.other_end - tile.end + (C::kHoldsKeys ? 0 : 1 - p.window);
    stream_first_ = max(tile.other_first, band_start(first));
    steps = ceil_div(max(0, band_end(min(first + 2 * kRows, end) - 1) - stream_first_), kRows);
  }

  // The tiles in flight start where all their bands overlap, so they share their reads in L2.
  __device__ __forceinline__ int streamed_row(int step) const {
    return stream_first_ + kRows * (C::kHoldsKeys ? steps - 1 - step : step);
  }

  __device__ __forceinline__ int band_start(int row) const { return row + offset_; }
  __device__ __forceinline__ int band_end(int row) const {
    return min(band_start(row) + window_, other_end_);
  }

  // For the 64 x 64 block with this corner.
  __device__ __forceinline__ bool meets_any(int row, int streamed) const {
    return row < end && streamed + kRows > band_start(row) && streamed < band_end(row + kRows - 1);
  }
  __device__ __forceinline__ bool meets_all(int row, int streamed) const {
    return streamed >= band_start(row + kRows - 1) && streamed + kRows <= band_end(row);
  }

  const int first, end, head;
  int steps;

 private:
  const int window_, other_end_;
  int offset_, stream_first_;
};

// Every warp of a block walks the same sequence. The work is sorted by size and dealt out back
// and forth, which evens the blocks' loads with no counter to share.
template <class C, class Body>
__device__ __forceinline__ void for_each_work(const Params& p, Body&& body) {
  const Tiles& tiles = C::kHoldsKeys ? p.key_tiles : p.query_tiles;
  const uint32_t heads = C::kHoldsKeys ? p.kv_heads : p.heads;
  CUTE_NO_UNROLL
  for (uint32_t round = 0;; ++round) {
    const uint32_t i = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (i >= tiles.count * heads) return;
    body(Work<C>(p, tiles.data[i / heads], i % heads));
  }
}

}  // namespace fp8lora::attention
