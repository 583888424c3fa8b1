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
    // Tiles in flight form a patch about as wide as it is tall, which keeps their inputs in L2.
    constexpr unsigned kBand = 2048 / C::kTokens;
    const unsigned width = p.tile.multicast;
    const unsigned token_tiles = ceil_div(p.out.rows, C::kTokens);
    const unsigned columns = ceil_div(p.out.columns, kTileFeatures * width);
    for (unsigned i = blockIdx.x / width; i < token_tiles * columns; i += gridDim.x / width) {
      const unsigned band = i / (kBand * columns) * kBand, inside = i % (kBand * columns);
      const unsigned height = min(kBand, token_tiles - band);
      const int token = (band + inside % height) * C::kTokens;
      const int feature = (inside / height * width + blockIdx.x % width) * kTileFeatures;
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
