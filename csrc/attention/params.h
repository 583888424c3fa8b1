// What the host hands to attention's kernels. `ops/attention/` defines what they compute, and
// `forward/softmax.cuh` how the forward rounds.
#pragma once

#include "../common.h"
#include "../quant/params.h"

namespace fp8lora::attention {

constexpr int kSpan = 512;      // keys whose softmax starts from nothing
constexpr int kTileRows = 128;  // of a `Tile`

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

struct Backward {
  Matrix q, k, v, out, d_out, dq, dk, dv;  // bf16 [tokens, heads * dim]
  const float* lse;                        // [heads, queries]: the log of each softmax's sum
  float* delta;                            // the same shape: scratch, for the dot of out and d_out
  Tiles query_tiles, key_tiles;
  int heads, kv_heads, dim;
  int window;  // the keys that a query sees, at most
  float scale;
  // Null, or [queries, keys]: false hides a further key. Both sizes have `kTileRows` to spare.
  const bool* mask;
  int64_t mask_pitch;
};

void backward(const Backward& params, cudaStream_t stream);

// Keys and values, read where they are. Each sequence has a range of key numbers, and key n is in
// page `table[n / page_size]`. A trainer's tokens are pages of one.
struct Keys {
  Matrix k, v;       // in a cache, a "row" is a unit that divides its strides
  const int* table;  // null: key n is row n
  Divisor page_size;
  int page_step, token_step;  // in rows
  int64_t head_bytes;
  bool is_cache;
  const float* scales;  // null, or of an FP8 cache, as in `Fp8Pages`
};

// What both of the forward's kernels take.
struct Forward {
  Matrix q, out;  // bf16 [tokens, heads * dim]
  Keys keys;
  int heads, kv_heads, dim;
  Divisor group;  // query heads to a key head
  int window;
  float scale;
};

// For sequences with many queries. A block takes a tile of them through all its spans.
struct Prefill : Forward {
  Tiles tiles;
  const int* tile_count;  // null, or how many of `tiles` there really are
  float* lse;             // null, or as in `Backward`
  float* folded;          // for heads of 256 or more: scratch, [multiprocessors, 128, 256]
};

void prefill(const Prefill& params, cudaStream_t stream);

// One span, and the few queries that read it: a sequence's own, or those of several that share it.
// Where there is work for every block anyway, a sequence of two spans is one piece.
struct Piece {
  static constexpr int kMostQueries = 16;

  struct alignas(16) Query {
    int token, position;
    int slot;  // in `Decode`'s scratch
  };

  int key_zero;    // the number of the sequence's first key
  int first, end;  // positions: no other key may be read
  int count;
  Query queries[kMostQueries];
};

struct alignas(16) Counts {
  int pieces, short_pieces;  // the short ones are listed from the end, and taken last
  int tiles;
  int tokens;  // the rest are padding
};

// Divides a sampler's step between `decode` and `prefill`.
struct Plan {
  const int *page_table, *query_starts, *key_counts;
  int64_t table_stride;
  int sequences, spans, page_size, window;
  int few_queries;    // a sequence with more is prefilled
  int piece_queries;  // at most
  int most_pieces;
  bool fills_gpu;  // with a piece for each sequence
  Counts* counts;  // zeros at first
  Piece* pieces;
  Tile* tiles;
};

void plan(const Plan& params, cudaStream_t stream);

// For sequences with few queries. A block takes a piece, and a query's last block folds its spans.
// The page table and the plan are read before the previous kernel has ended. In the scratch and in
// `lse`, a head of 512 counts as two of 256.
struct Decode : Forward {
  const Counts* counts;
  const Piece* pieces;
  int most_pieces;
  int spans;      // that one query sees, at most
  int* arrivals;  // [slots, heads]: zeros, before and after
  float* sums;    // scratch, [slots, heads, spans, dim]
  float* totals;  // scratch, [slots, heads, spans, 2]
  float* lse;     // null, or [tokens, heads]: the log of each softmax's sum
};

void decode(const Decode& params, cudaStream_t stream);

// A page's head has each token's key and value, and then each token's two scales. So a key starts
// where a line of L2 does. A page is whole runs of this many tokens.
constexpr int kFp8Run = 16;

struct Fp8Pages {
  uint8_t* data[2];  // the first key and value
  float* scales;
  int page_size, dim;  // zeros fill a head up to this
  int64_t page_bytes, token_bytes, head_bytes;
};

struct Rounding {
  Matrix k, v;  // bf16 [tokens, heads * dim]
  int dim;
  bf16* rounded;  // [2, tokens, heads, dim]. If null, each token goes to its slot in the pages
  Fp8Pages pages;
  const int64_t* slots;  // negative for padding
};

void round_heads(const Rounding& params, cudaStream_t stream);

// `ops/attention/choose_blocks.py` says what these are. Strides count elements.
struct BlockChoice {
  const bf16* queries;  // [queries, heads, dim]
  const int64_t *sequences, *positions;
  int heads, dim;
  const bf16* keys;
  const int* page_table;
  int64_t page_stride, key_stride, table_stride;
  int page_size, spacing, most_blocks, block, budget;
  float* scores;  // scratch, [queries, most_blocks]
  int *places, *counts;
};

void choose_blocks(const BlockChoice& params, int queries, cudaStream_t stream);

// out[i] is the sum of x[rows[j]] for j from offsets[i] up to offsets[i + 1], in that order.
// With no offsets, it is x[rows[i]].
void sum_rows(const Matrix& x, const int* rows, const int* offsets, const Matrix& out,
              cudaStream_t stream);

}  // namespace fp8lora::attention
