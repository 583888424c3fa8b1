// What the host hands to the elementwise kernels. Tensors are contiguous unless strides are given,
// and `rows` describes the result. `ops/elementwise/` defines what each one computes.
#pragma once

#include "../common.h"
#include "../quant/params.h"

namespace fp8lora {

struct Norm {
  const bf16* weight;
  float eps, offset;  // added to the mean square, and to the weight
};

// `residual` and `total` are null together, and `d_total` may be null.
void rms_norm(const bf16* x, const bf16* residual, Norm norm, bf16* total, bf16* y,
              const Rows& rows, cudaStream_t stream);
void rms_norm_backward(const bf16* dy, const bf16* x, const bf16* d_total, Norm norm, bf16* dx,
                       const Rows& rows, cudaStream_t stream);

void swiglu(const bf16* gate_up, Activation f, bf16* y, const Rows& rows, cudaStream_t stream);
// `dx` may be `gate_up`, and the FP8 copy may be `dy`: a row of either is read before it is
// written.
void swiglu_backward(const bf16* dy, const bf16* gate_up, Activation f, bf16* dx, const Rows& rows,
                     cudaStream_t stream);

// Experts' rows, each of which was multiplied by its router's weight after the activation.
struct Routed {
  const int64_t* choices;  // each row's index in `weights`
  const int64_t* experts;  // the row of `Rows::column_scale` that each one takes
  const float* weights;
  float* d_weights;
  bf16* weighted_y;  // the activation again, times the weight
  const bf16* low;   // [rows, ranks]: what the next adapter made of the activation
  bf16* weighted_low;
  int ranks;  // 0 if there is no such adapter
};

// `dy` is the gradient of `weighted_y`.
void routed_swiglu_backward(const bf16* dy, const bf16* gate_up, Activation f, const Routed& routed,
                            bf16* dx, const Rows& rows, cudaStream_t stream);

struct Rotary {
  const bf16* qkv;                  // [tokens, q_heads + 2 * k_heads, dim], and any gates
  const bf16 *q_weight, *k_weight;  // null: no norm
  const bf16 *cos, *sin;            // [positions, turned], repeated over the tokens
  const bf16* query_scale;          // null, or [positions]
  int positions, q_heads, k_heads, dim;
  int turned;  // a head's first values, which the rotary turns: a multiple of 16, or of 32 past 256
  float eps, weight_offset;
  bool spans_heads;  // one norm takes all the queries and one all the keys, or else each head
  bool has_gates;    // in `qkv`, each query is followed by its head's output gate
};

struct Heads {
  const bf16* data;
  int64_t batch_stride, token_stride, head_stride;
};

struct HeadGradients {
  Heads by_role[4];  // of the queries, the keys, the values and any gates
  int length;        // of each sequence in the batch
};

// A sampler's keys and values, each [pages, page_size, heads, dim] with the same strides.
struct Cache {
  bf16 *keys = nullptr, *values = nullptr;
  const int64_t* slots;  // each token's, counted through the pages; negative for padding
  int page_size, dim;    // a head that is shorter than `dim` is filled with zeros
  int64_t page_stride, token_stride, head_stride;
};

// The keys go to `k`, or else with the values to `cache`.
void norm_rotary(const Rotary& rotary, int tokens, bf16* q, bf16* k, const Cache& cache,
                 cudaStream_t stream);
void norm_rotary_backward(const Rotary& rotary, const HeadGradients& gradients, bf16* dx,
                          const Rows& rows, cudaStream_t stream);

// Each head of x, normed if there is a weight, times its gate's sigmoid or SiLU.
struct OutputGate {
  const bf16 *x, *gates;              // [tokens, heads, dim]
  int64_t token_stride, head_stride;  // of the gates
  int heads, dim;
  Norm norm;
  bool is_silu;
};

void gate_heads(const OutputGate& gate, bf16* y, const Rows& rows, cudaStream_t stream);
void gate_heads_backward(const OutputGate& gate, int tokens, const bf16* dy, bf16* dx,
                         bf16* d_gates, cudaStream_t stream);

// A token's residual streams, side by side. `hidden` is a multiple of 8.
struct Streams {
  int count, hidden;
};

void norm_streams(Streams streams, const bf16* x, Norm norm, bf16* y, const Rows& rows,
                  cudaStream_t stream);
void norm_streams_backward(Streams streams, const bf16* dy, const bf16* d_mixed, const bf16* gates,
                           const bf16* x, const bf16* d_total, Norm norm, bf16* dx,
                           const Rows& rows, cudaStream_t stream);
void mix_streams(Streams streams, const bf16* gates, const bf16* normed, bf16* y, const Rows& rows,
                 cudaStream_t stream);
void mix_streams_backward(Streams streams, const bf16* dy, const bf16* gates, const bf16* normed,
                          bf16* d_gates, const Rows& rows, cudaStream_t stream);
void inject(Streams streams, const bf16* x, const bf16* update, const bf16* logits, bf16* y,
            const Rows& rows, cudaStream_t stream);
void inject_backward(Streams streams, const bf16* dy, const bf16* update, const bf16* logits,
                     bf16* d_update, bf16* d_logits, const Rows& rows, cudaStream_t stream);

// `gradient` may be empty, and the padding of its rows is overwritten. A `cap` other than 0 first
// turns a logit into cap * tanh(logit / cap).
void logprobs(const Matrix& logits, const int64_t* targets, float temperature, float cap,
              float* chosen, float* entropy, const Matrix& gradient, cudaStream_t stream);

// A token for each row, and its log-prob. `ops/elementwise/draw.py` defines which.
void draw(const Matrix& logits, const int64_t* seeds, const int64_t* positions, float temperature,
          float cap, int64_t* tokens, float* chosen, cudaStream_t stream);

}  // namespace fp8lora
