// What the host hands to the fused kernels. Tensors are contiguous unless strides are given, and
// `rows` describes the result. `ops/fused_reference.py` defines what each one computes.
#pragma once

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

// A sampler's keys and values, each [pages, page_size, heads, dim] with the same strides.
struct Cache {
  bf16 *keys = nullptr, *values = nullptr;
  const int64_t* slots;  // each token's, counted through the pages; negative for padding
  int page_size;
  int64_t page_stride, token_stride, head_stride;
};

// The keys go to `k`, or else with the values to `cache`.
void norm_rotary(const Rotary& rotary, int tokens, bf16* q, bf16* k, const Cache& cache,
                 cudaStream_t stream);
void norm_rotary_backward(const Rotary& rotary, Heads dq, Heads dk, Heads dv, int length, bf16* dx,
                          const Rows& rows, cudaStream_t stream);

// `gradient` may be null.
void logprobs(const bf16* logits, const int64_t* targets, int tokens, int vocabulary,
              float temperature, float* chosen, float* entropy, bf16* gradient,
              cudaStream_t stream);

// A token for each row, and its log-prob. `ops/draw.py` defines which.
void draw(const bf16* logits, const int64_t* seeds, const int64_t* positions, int rows,
          int vocabulary, float temperature, int64_t* tokens, float* chosen, cudaStream_t stream);

}  // namespace fp8lora
