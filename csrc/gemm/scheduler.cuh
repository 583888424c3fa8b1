// Which tiles a thread block computes. Every warp of the block walks the same sequence.
#pragma once

#include "config.cuh"

namespace fp8lora::gemm {

struct Work {
  int token, feature;           // the tile's first
  int first_stage, last_stage;  // its stages along the depth, half-open
  int adapter_stages;           // the stages of `low @ up^T` that follow them
};

template <class C, class Body>
__device__ __forceinline__ void for_each_tile(const Params& p, Body&& body) {
  const int stages = ceil_div(p.x.columns, C::kDepth);
  const int adapter_stages = ceil_div(p.low.columns, kStageRanks);
  if constexpr (C::kPersistent) {
    const Walk& walk = p.walk;
    const uint32_t shift = p.tile.multicast - 1;  // its logarithm, since it is 1 or 2
    for (uint32_t i = blockIdx.x >> shift; i < walk.pieces; i += gridDim.x >> shift) {
      const uint32_t band = i / walk.band_size, inside = i - band * walk.band_size.value;
      const bool is_whole = band < walk.whole_bands;
      const uint32_t column = is_whole ? inside / C::kBandHeight : inside / walk.last_height;
      const uint32_t row = inside - column * (is_whole ? C::kBandHeight : walk.last_height.value);
      const int token = (band * C::kBandHeight + row) * C::kTokens;
      const int feature = ((column << shift) + (blockIdx.x & shift)) * kTileFeatures;
      body(Work{token, feature, 0, stages, adapter_stages});
    }
  } else {
    const int split = blockIdx.y, splits = gridDim.y;
    body(Work{int(blockIdx.z) * C::kTokens, int(blockIdx.x) * kTileFeatures,
              stages * split / splits, stages * (split + 1) / splits,
              split == 0 ? adapter_stages : 0});
  }
}

// Clusters are [splits][multicast]: this is the rank of the first block that shares this one's x.
__device__ __forceinline__ uint32_t first_multicast_rank(const Params& p) {
  return cute::block_rank_in_cluster() & ~(p.tile.multicast - 1);
}

}  // namespace fp8lora::gemm
