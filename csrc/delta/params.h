// What the host hands to a delta net's kernels. `ops/delta/` defines what each one computes.
#pragma once

#include "../common.h"
#include "../quant/params.h"

namespace fp8lora {

// Over the first `channels` columns of x.
struct Convolution {
  static constexpr int kTaps = 4;

  const bf16* x;       // [tokens, width], with rows `pitch` elements apart
  const bf16* weight;  // [channels, kTaps]
  const int* sources;  // [tokens, kTaps]: the token that each tap reads, or -1
  int width, pitch, channels;
};

// `sources` inverted. Those who read token t through tap j start at offsets[t * kTaps + j].
struct Readers {
  const int *tokens, *offsets;
};

// The result; or with its gradient `dy`, the `d_sums` that the backward needs.
void convolve(const Convolution& c, const bf16* dy, const Matrix& y, cudaStream_t stream);
// `d_rest` is the gradient of x's other columns.
void convolve_backward(const Convolution& c, Readers readers, const bf16* d_sums,
                       const bf16* d_rest, bf16* dx, const Rows& rows, cudaStream_t stream);

}  // namespace fp8lora
