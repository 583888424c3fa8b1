// What the host hands to the adapters' kernels. Every matrix is bf16, and ranks come in eights.
#pragma once

#include <algorithm>
#include <vector>

#include "../common.h"
#include "../quant/params.h"

namespace fp8lora::adapter {

// out [tokens, ranks] = x [tokens, features] @ factor [features, ranks]. A token's result does not
// depend on its batch, since both kernels add in the order that `Depth` lays down. A `signal`
// is raised as soon as x is whole.
void to_ranks(const Matrix& out, const Matrix& x, const Matrix& factor, int* signal,
              cudaStream_t stream);
void to_ranks_for_few_tokens(const Matrix& out, const Matrix& x, const Matrix& factor, int* signal,
                             cudaStream_t stream);

// Two linear layers' weights, as one matrix [rows, features]. The second may have no rows.
struct Weights {
  Matrix first, second;
  int rows, columns;
};

struct Result {
  Floats values;
  int columns;
  int64_t stride;
  const bf16* addend = nullptr;  // laid out alike, and added in fp32 to the rounded product
};

// The bits of `to_ranks`, for a few tokens.
void narrow_linear(const Result& out, const Matrix& x, const Weights& weights, cudaStream_t stream);

// out [features, ranks] = x^T @ low [tokens, ranks]. With `up`, f(x) * up takes x's place.
void over_tokens(const Matrix& out, const Matrix& x, const Matrix& up, Activation f,
                 const Matrix& low, cudaStream_t stream);

// Rows that are sorted by expert.
struct Groups {
  const int* ends;  // on the device: one past each expert's last row
  int count;
};

struct GroupedProduct {
  Matrix out, x, narrow;
  const int64_t* tokens;  // each row's in x; null if x is sorted already
};

// The same two for experts, whose factors or results lie one below another. A row's sum runs in
// the order of its features, so it does not depend on the batch either.
void grouped_to_ranks(const GroupedProduct& product, const Groups& groups, cudaStream_t stream);
// An adapter's two gradients, which have the same ranks, share a launch.
void grouped_over_tokens(const GroupedProduct& first, const GroupedProduct& second,
                         const Groups& groups, cudaStream_t stream);

// The order of a sum. Tensor cores add up each piece from zero, 16 terms at a time. A thread block
// adds the pieces of its slab in turn, and a cluster adds the slabs in turn.
struct Depth {
  static constexpr int kStep = 64, kPieces = 8, kMaxSlabs = 8;

  explicit Depth(int size, int most_slabs = kMaxSlabs)
      : size(size),
        piece(kStep * std::max(2, ceil_div(size, kStep * kPieces * most_slabs))),
        slabs(ceil_div(size, kPieces * piece)) {}

  int size, piece, slabs;
};

// A contiguous bf16 or fp32 matrix, and its place in a larger bf16 one.
struct Block {
  bf16* corner;
  Floats part;
  int rows, columns;
  int row_stride, column_stride;  // of its place
  float factor;
};

// Copies each part, times its factor, into its place; or, to `unpack`, out of it.
void copy_blocks(const std::vector<Block>& blocks, bool unpack, cudaStream_t stream);

// The same for experts: a contiguous part [outer, ranks, inner], and its place, where the ranks
// lie side by side.
struct StackedBlock {
  bf16* corner;
  Floats part;
  int outer, inner, ranks;
  int64_t outer_stride, inner_stride;  // of its place
  float factor;
};

void copy_stack(const StackedBlock& block, bool unpack, cudaStream_t stream);

// One adapter's ranks among those of a packed one, and the mask of its input.
// `ops/adapter/dropout.py` defines the mask, and the three products that regenerate it.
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

}  // namespace fp8lora::adapter
