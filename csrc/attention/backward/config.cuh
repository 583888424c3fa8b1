// The shape of the backward's two kernels, their shared memory, and the work of one tile.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include "../blocks.cuh"
#include "../params.h"

namespace fp8lora::attention {

constexpr int kConsumerWarps = 8;
constexpr int kThreads = 32 * kConsumerWarps + 128;

enum class Holds { kQueries, kKeys };

template <Holds holds, int dim>
struct Config {
  static constexpr bool kHoldsKeys = holds == Holds::kKeys;
  static constexpr int kDim = dim, kBoxes = dim / kBoxColumns;
  static constexpr int kStages = 8 / kBoxes;
  // A wide head's two gradients do not fit in one warpgroup, so both take the same rows.
  static constexpr bool kIsWide = dim > 128;
  static constexpr int kHeldBlocks = kIsWide ? 1 : 2;
};

template <class C>
struct SharedStorage {
  // 64 rows of one head: of Q and dO, or of K and V.
  using Pair = uint8_t[2][C::kBoxes * kBoxBytes];
  struct Statistics {
    float log2_sum[kRows], delta[kRows];
  };

  Pair held[C::kHeldBlocks];
  Pair stages[C::kStages];
  uint8_t staged_output[kConsumerWarps][kStagedBytes];
  Statistics statistics[C::kStages];               // of a stage's queries
  float4 passed[C::kIsWide ? kRows / 8 : 1][128];  // probabilities, from warpgroup 0 to 1
  cutlass::arch::ClusterTransactionBarrier held_full[2], full[C::kStages];
  cutlass::arch::ClusterBarrier held_empty[2], empty[C::kStages], passed_full, passed_empty;
};

struct TensorMaps {
  CUtensorMap held[2], streamed[2], out;
};

// One head of one tile, or of half of one. A held row meets a band of streamed rows: `window` of
// them, from `band_start(row)` on, less those outside the sequence.
template <class C>
class Work {
 public:
  __device__ __forceinline__ Work(const Backward& p, const Tile& tile, int first, int head)
      : first(first), end(tile.end), head(head), window_(p.window), other_end_(tile.other_end) {
    // A sequence's last query and its last key are the same token.
    offset_ = tile.other_end - tile.end + (C::kHoldsKeys ? 0 : 1 - p.window);
    stream_first_ = max(tile.other_first, band_start(first));
    steps = ceil_div(max(0, band_end(min(first + C::kHeldBlocks * kRows, end) - 1) - stream_first_),
                     kRows);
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

template <class C, class Body>
__device__ __forceinline__ void for_each_work(const Backward& p, Body&& body) {
  const Tiles& tiles = C::kHoldsKeys ? p.key_tiles : p.query_tiles;
  constexpr int kParts = 2 / C::kHeldBlocks;
  for_each_dealt(tiles.count * kParts, C::kHoldsKeys ? p.kv_heads : p.heads,
                 [&](uint32_t part, int head) {
                   const Tile tile = tiles.data[part / kParts];
                   const int first = tile.first + part % kParts * kRows;
                   if (!C::kIsWide || first < tile.end) body(Work<C>(p, tile, first, head));
                 });
}

}  // namespace fp8lora::attention
