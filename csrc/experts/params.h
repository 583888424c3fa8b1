// What the host hands to routing's kernels. `ops/experts/` defines what each one computes.
#pragma once

#include "../common.h"
#include "../quant/params.h"

namespace fp8lora {

// Each token's `choices` experts, of at most 32, and their weights.
struct Choice {
  int tokens, experts, choices;
  int64_t logit_stride;
  bool is_normalized;  // then the softmax is over the chosen alone
  int64_t* chosen;
  float* weights;
};

void choose(Floats logits, const Choice& choice, cudaStream_t stream);
// `d_logits` is [tokens, experts].
void choose_backward(Floats logits, const Choice& choice, const float* d_weights, float* d_logits,
                     cudaStream_t stream);

// From `chosen` to the fields of `Routing` in `ops/experts/routing.py`.
struct Sort {
  const int64_t* chosen;
  int rows;
  Divisor choices_per_token;
  int64_t *choices, *tokens, *experts, *places;
  int* ends;
};

void sort_choices(const Sort& sort, int experts, cudaStream_t stream);

// Copies each token's row, and any scales that it has, to its `count` places.
struct Spread {
  const int64_t* places;  // [tokens, count]
  const uint4* x;
  uint4* y;
  const float* x_scale;  // [groups][tokens]
  float* y_scale;        // [groups][tokens * count]
  int count, vectors, groups;
};

void spread(const Spread& spread, int tokens, cudaStream_t stream);

// For FP8 rows that differ from one of a token's experts to the next: each expert has its own row
// of `Rows::column_scale`. A row gets one scale.
struct Gather {
  static constexpr int kMaxWidth = 8192;

  const int64_t* tokens;
  const int* ends;
  int experts;
};

void gather(const bf16* x, const Gather& from, const Rows& rows, cudaStream_t stream);

// The `count` rows whose sum is each token's result.
struct Combine {
  const int64_t* places;  // [tokens, count]
  const float* weights;   // null, or [tokens, count]
  int count;
  bool adds_to_out;  // the sum, once rounded, is added to what `y` holds
};

void combine(const bf16* x, const Combine& from, bf16* y, const Rows& rows, cudaStream_t stream);

}  // namespace fp8lora
