// What the host hands to attention's kernels. `ops/attention/causal.py` defines what they compute.
#pragma once

#include "../common.h"
#include "../quant/params.h"

namespace fp8lora::attention {

// Up to 128 of one sequence's queries, or of its keys, and the rows of the other kind that they
// may meet. All ranges are half-open.
struct alignas(16) Tile {
  int first, end;  // `end` is the sequence's
  int other_first, other_end;
};

// The most work comes first.
struct Tiles {
  const Tile* data;
  int count;
};

struct Params {
  Matrix q, k, v, out, d_out, dq, dk, dv;  // bf16 [tokens, heads * dim]
  const float* lse;                        // [heads, queries]: the log of each softmax's sum
  float* delta;                            // the same shape: scratch, for the dot of out and d_out
  Tiles query_tiles, key_tiles;
  int heads, kv_heads, dim;
  int window;  // the keys that a query sees, at most
  float scale;
};

void backward(const Params& params, cudaStream_t stream);

// One query for each sequence, over a sampler's cache. `ops/attention/paged.py` defines the result.
struct Decode {
  const bf16 *q, *keys, *values;  // [sequences, heads, dim], and [pages, page_size, kv_heads, dim]
  bf16* out;
  const int *page_table, *key_counts;  // read before the previous kernel has ended
  int64_t table_stride, page_stride, head_stride;
  uint32_t token_stride;
  Divisor page_size;
  int sequences, heads, kv_heads, dim;
  float scale;
};

void decode(const Decode& params, cudaStream_t stream);

// out[i] is the sum of x[rows[j]] for j from offsets[i] up to offsets[i + 1], in that order.
// With no offsets, it is x[rows[i]].
void sum_rows(const Matrix& x, const int* rows, const int* offsets, const Matrix& out,
              cudaStream_t stream);

}  // namespace fp8lora::attention
