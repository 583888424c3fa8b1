// What the host hands to the fused kernels. Tensors are contiguous unless strides are given, and
// `rows` describes the result. `ops/fused_reference.py` defines what each one computes.
#pragma once

#include <vector>

#include "../common.h"
#include "../quant/params.h"

namespace fp8lora {

struct Norm {
  const bf16* weight;
  float eps;
};

// `residual` and `total` are null together.
void rms_norm(const bf16* x, const bf16* residual, Norm norm, bf16* total, bf16* y,
              const Rows& rows, cudaStream_t stream);
void rms_norm_backward(const bf16* dy, const bf16* x, const bf16* d_total, Norm norm, bf16* dx,
                       const Rows& rows, cudaStream_t stream);

void swiglu(const bf16* gate_up, bf16* y, const Rows& rows, cudaStream_t stream);
// `dx` may be `gate_up`, and the FP8 copy may be `dy`: a row of either is read before it is
// written.
void swiglu_backward(const bf16* dy, const bf16* gate_up, bf16* dx, const Rows& rows,
                     cudaStream_t stream);

struct Rotary {
  const bf16* qkv;                  // [tokens, q_heads + 2 * k_heads, dim]
  const bf16 *q_weight, *k_weight;  // null: no norm
  const bf16 *cos, *sin;            // [positions, dim], repeated over the tokens
  int positions, q_heads, k_heads, dim;
  float eps;
};

struct Heads {
  const bf16* data;
  int64_t batch_stride, token_stride, head_stride;
};

void norm_rotary(const Rotary& rotary, int tokens, bf16* q, bf16* k, cudaStream_t stream);
void norm_rotary_backward(const Rotary& rotary, Heads dq, Heads dk, Heads dv, int length, bf16* dx,
                          const Rows& rows, cudaStream_t stream);

// A contiguous bf16 or fp32 matrix, and its place in a larger bf16 one.
struct Block {
  bf16* corner;
  void* part;
  int rows, columns, pitch;
  float factor;
  bool is_fp32;
};

// Copies each part, times its factor, into its place; or, to `unpack`, out of it.
void copy_blocks(const std::vector<Block>& blocks, bool unpack, cudaStream_t stream);

// One adapter's ranks among those of a packed one, and the mask of its input.
// `ops/dropout.py` defines the mask, and the three products that regenerate it.
struct Dropout {
  int first_rank, end_rank;  // multiples of 8
  uint32_t threshold;        // of 65536: an element whose 16 random bits are below it is dropped
  const int64_t* seed;
};

void dropout_down(const Matrix& x, const Matrix& a, const Matrix& low, const Dropout& dropout,
                  cudaStream_t stream);
// `partial_sums` is [splits, ranks, width]: each split takes a share of the tokens.
void dropout_a_gradient(const Matrix& x, const Matrix& d_low, float* partial_sums, int splits,
                        const Dropout& dropout, cudaStream_t stream);
// Adds to `dx`.
void dropout_x_gradient(const Matrix& d_low, const Matrix& a_transposed, const Matrix& dx,
                        const Dropout& dropout, cudaStream_t stream);

// `gradient` may be null.
void logprobs(const bf16* logits, const int64_t* targets, int tokens, int vocabulary,
              float temperature, float* chosen, bf16* gradient, cudaStream_t stream);

}  // namespace fp8lora
