// What the host hands to the GEMM kernels.
//
// Both directions compute out[token, feature] = sum over depth of x[token, depth] * W, plus
// low @ up^T. The forward's features are the weight's rows and its depth the weight's columns;
// the backward's are the other way round, over the same bytes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace fp8lora::gemm {

enum class Direction { kForward, kBackward };

enum class Mode {
  kRow,    // FP8 input; no weight scale varies along the depth, so all are applied at the end
  kBlock,  // FP8 input; partial sums are scaled every 128 steps of depth
  kBf16,   // bf16 input; the weight is dequantized in registers
};

struct Matrix {
  void* data = nullptr;
  int rows = 0, columns = 0;
  int64_t pitch = 0;  // bytes from one row to the next
};

struct Scales {
  const float* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
  int block_rows = 1, block_columns = 1;
};

struct Tile {
  int tokens;
  int splits;     // thread blocks that share one tile's depth; 0 picks the persistent kernel
  int multicast;  // thread blocks, side by side in features, that share one load of x
};

struct Params {
  Matrix out, x, weight, low, up;
  Scales x_scales, weight_scales;
  const __nv_bfloat16* bias = nullptr;
  Tile tile;
  // Set when the kernel before this one is `launch_down`, which is then allowed to overlap it.
  bool low_is_in_flight = false;
};

template <Direction direction, Mode mode>
void launch(const Params& params, cudaStream_t stream);

// low = x @ down^T for a few tokens, all bf16.
void launch_down(const Matrix& low, const Matrix& x, const Matrix& down, cudaStream_t stream);

}  // namespace fp8lora::gemm
