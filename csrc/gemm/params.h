// What the host hands to the GEMM kernels.
//
// Both directions compute out[token, feature] = sum over depth of x[token, depth] * W, plus
// low @ up^T. The forward's features are the weight's rows and its depth the weight's columns;
// the backward's are the other way round, over the same bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "../common.h"

namespace fp8lora::gemm {

enum class Direction { kForward, kBackward };

// x's type, and whether the weight's scales vary along the depth. Row scales are applied once, at
// the end. Block scales are applied to FP8 partial sums, or to the weight as it becomes bf16.
// To the bf16 backward even row scales vary along the depth, so it has no row mode.
enum class Mode { kFp8Row, kFp8Block, kBf16Row, kBf16Block };

struct WeightScales {
  const float* data;
  uint32_t row_stride, column_stride;
  Divisor block_rows, block_columns;
};

struct TokenScales {
  const float* data = nullptr;
  uint32_t token_stride = 0;
  int64_t group_stride = 0;
};

struct Tile {
  int tokens;           // up to 64 make the tile narrow
  int multicast;        // thread blocks, side by side in features, that share one load of x
  int stages_per_poll;  // of its weight, which a block loads ahead each time it looks at the signal
  bool is_long =
      false;  // narrow with more tokens, as only the row-scaled FP8 forward has registers for
};

// The order of work: band by band of token tiles, and column by column in a
// band. A piece of work is one tile, or two that share x. The tensor cores idle while a block finds
// its next piece, so the launcher prepares the divisions.
struct Walk {
  uint32_t pieces, whole_bands;
  Divisor band_size, last_height;
  int tokens;  // from one tile to the next
};

// A grouped GEMM's tokens are sorted by expert. `weight`, `up` and `weight_scales` then describe
// the first expert's, and each later one's follow in memory.
struct Experts {
  const int* ends = nullptr;  // on the device: one past each expert's last token
  int count = 1;
  uint32_t scale_stride = 0;
  Divisor pieces_across;  // the features
};

struct Params {
  Matrix out, x, weight, low, up;
  WeightScales weight_scales;
  TokenScales x_scales;
  const __nv_bfloat16* bias = nullptr;
  // The sampler's: the kernel before this one computes `low`, and raises it once x is whole. With
  // it, a narrow tile multiplies x meanwhile, and loads its weight even earlier.
  const int* signal = nullptr;
  bool adds_to_out = false;  // the result, once rounded, is added to what `out` holds
  Tile tile;
  Walk walk;
  Experts experts;
};

template <Direction direction, Mode mode, bool grouped = false>
void launch(const Params& params, cudaStream_t stream);

}  // namespace fp8lora::gemm
