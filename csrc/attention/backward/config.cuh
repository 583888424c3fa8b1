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

template <Holds holds, int dim, bool has_mask>
struct Config {
  static constexpr bool kHoldsKeys = holds == Holds::kKeys, kHasMask = has_mask;
  static constexpr int kDim = dim, kBoxes = dim / kBoxColumns;
  // A wide head's two gradients do not fit in one warpgroup, so both take the same rows. Of a head
  // of 512 not even one fits, so each part of its columns is a work of its own.
  static constexpr bool kIsWide = dim > 128;
  static constexpr int kHeldBlocks = kIsWide ? 1 : 2;
  static constexpr int kParts = dim > 256 ? 2 : 1, kColumns = dim / kParts;
  // Rows in a stage: as many as the sums leave registers for, or the held rows leave memory for.
  static constexpr int kSums = dim * (1 + kHoldsKeys);
  static constexpr int kStreamed = dim > 256      ? 16
                                   : kIsWide      ? 64
                                   : has_mask     ? 48
                                   : kSums <= 128 ? 128
                                                  : 80;
  static constexpr int kStages = dim > 256 ? 2 : 32768 / (kStreamed * dim);
};

template <class C>
struct SharedStorage {
  // Rows of one head: of Q and dO, or of K and V.
  template <int rows>
  using Pair = uint8_t[2][C::kBoxes * rows * kRowBytes];
  struct Statistics {
    float log2_sum[C::kStreamed], delta[C::kStreamed];
  };

  Pair<kRows> held[C::kHeldBlocks];
  Pair<C::kStreamed> stages[C::kStages];
  uint8_t staged_output[kConsumerWarps][kStagedBytes];
  Statistics statistics[C::kStages];                      // of a stage's queries
  float4 passed[C::kIsWide ? C::kStreamed / 8 : 1][128];  // probabilities, from warpgroup 0 to 1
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
  __device__ __forceinline__ Work(const Backward& p, const Tile& tile, int first, int head,
                                  int part)
      : first(first),
        end(tile.end),
        head(head),
        part(part),
        window_(p.window),
        other_end_(tile.other_end) {
    // A sequence's last query and its last key are the same token.
    offset_ = tile.other_end - tile.end + (C::kHoldsKeys ? 0 : 1 - p.window);
    stream_first_ = max(tile.other_first, band_start(first));
    steps = ceil_div(max(0, band_end(min(first + C::kHeldBlocks * kRows, end) - 1) - stream_first_),
                     C::kStreamed);
  }

  // The tiles in flight start where all their bands overlap, so they share their reads in L2.
  __device__ __forceinline__ int streamed_row(int step) const {
    return stream_first_ + C::kStreamed * (C::kHoldsKeys ? steps - 1 - step : step);
  }

  __device__ __forceinline__ int band_start(int row) const { return row + offset_; }
  __device__ __forceinline__ int band_end(int row) const {
    return min(band_start(row) + window_, other_end_);
  }

  // For the block of scores with this corner.
  __device__ __forceinline__ bool meets_any(int row, int streamed) const {
    return row < end && streamed + C::kStreamed > band_start(row) &&
           streamed < band_end(row + kRows - 1);
  }
  __device__ __forceinline__ bool meets_all(int row, int streamed) const {
    return streamed >= band_start(row + kRows - 1) && streamed + C::kStreamed <= band_end(row);
  }

  const int first, end, head, part;
  int steps;

 private:
  const int window_, other_end_;
  int offset_, stream_first_;
};

template <class C, class Body>
__device__ __forceinline__ void for_each_work(const Backward& p, Body&& body) {
  const Tiles& tiles = C::kHoldsKeys ? p.key_tiles : p.query_tiles;
  constexpr int kCuts = 2 / C::kHeldBlocks;
  const int heads = C::kHoldsKeys ? p.kv_heads : p.heads;
  for_each_dealt(tiles.count * kCuts, heads * C::kParts, [&](uint32_t cut, uint32_t part) {
    const Tile tile = tiles.data[cut / kCuts];
    const int first = tile.first + cut % kCuts * kRows;
    if (C::kIsWide && first >= tile.end) return;
    body(Work<C>(p, tile, first, part / C::kParts, part % C::kParts));
  });
}

}  // namespace fp8lora::attention
