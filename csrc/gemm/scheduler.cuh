// Which tiles a thread block computes. Every warp of the block walks the same sequence.
#pragma once

#include "config.cuh"

namespace fp8lora::gemm {

struct Work {
  int token, feature;  // the tile's first
  int stages;          // along the depth
  int adapter_stages;  // of `low @ up^T`, which follow them
  bool is_last;        // of this block's
  int expert = 0;
  int end = 0;  // of the tokens that a grouped tile stores
};

template <class C>
__device__ __forceinline__ int tokens_in(const Params& p, const Work& work) {
  if constexpr (C::kEvensOut) return p.walk.tokens;
  if constexpr (!C::kShrinks) return C::kTokens;
  return max(128, ceil_div(work.end - work.token, C::kBoxTokens) * C::kBoxTokens);
}

__device__ __forceinline__ uint32_t first_piece(const Params& p) {
  return blockIdx.x >> (p.tile.multicast - 1);
}

__device__ __forceinline__ uint32_t next_piece(const Params& p, uint32_t piece) {
  return piece + (gridDim.x >> (p.tile.multicast - 1));
}

template <class C>
__device__ __forceinline__ Work work_of(const Params& p, uint32_t piece) {
  const Walk& walk = p.walk;
  const uint32_t shift = p.tile.multicast - 1;  // its logarithm, since it is 1 or 2
  const uint32_t band = piece / walk.band_size, inside = piece - band * walk.band_size.value;
  const bool is_whole = band < walk.whole_bands;
  const uint32_t column = is_whole ? inside / C::kBandHeight : inside / walk.last_height;
  const uint32_t row = inside - column * (is_whole ? C::kBandHeight : walk.last_height.value);
  return {int(band * C::kBandHeight + row) * (C::kEvensOut ? walk.tokens : C::kTokens),
          int((column << shift) + (blockIdx.x & shift)) * C::kFeatures,
          ceil_div(p.x.columns, C::kDepth), ceil_div(p.low.columns, kStageRanks),
          next_piece(p, piece) >= walk.pieces};
}

// Expert by expert, each from its own first token. Only the device knows how many pieces there are.
// An expert's last tile also multiplies the next one's tokens, and does not store them.
template <class C, class Body>
__device__ __forceinline__ void for_each_grouped_tile(const Params& p, Body&& body) {
  const Divisor& across = p.experts.pieces_across;
  const uint32_t shift = p.tile.multicast - 1;
  uint32_t piece = first_piece(p);  // counted from the expert's first
  int start = 0;
  CUTE_NO_UNROLL
  for (int expert = 0; expert < p.experts.count; ++expert) {
    const int end = min(max(p.experts.ends[expert], start), p.out.rows);
    const uint32_t tiles = ceil_div(end - start, C::kTokens), pieces = tiles * across.value;
    auto first_token = [&](uint32_t tile) {
      const uint32_t boxes = ceil_div(end - start, C::kBoxTokens);
      return start + int(C::kShrinks ? boxes / tiles * tile + min(tile, boxes % tiles) : tile) *
                         C::kBoxTokens;
    };
    for (; piece < pieces; piece = next_piece(p, piece)) {
      const uint32_t row = piece / across, column = piece - row * across.value;
      body(Work{first_token(row), int((column << shift) + (blockIdx.x & shift)) * C::kFeatures,
                ceil_div(p.x.columns, C::kDepth), ceil_div(p.low.columns, kStageRanks), false,
                expert, min(end, first_token(row + 1))});
    }
    piece -= pieces;
    start = end;
  }
}

template <class C, class Body>
__device__ __forceinline__ void for_each_tile(const Params& p, Body&& body) {
  if constexpr (C::kGrouped) {
    for_each_grouped_tile<C>(p, body);
  } else {
    for (uint32_t i = first_piece(p); i < p.walk.pieces; i = next_piece(p, i)) {
      body(work_of<C>(p, i));
    }
  }
}

}  // namespace fp8lora::gemm
