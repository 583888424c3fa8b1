// The three products in which an adapter meets its dropped-out input. Each regenerates the mask
// from a seed, in registers, so neither the mask nor the masked input is ever in memory.
//
// They are bound by memory, so fragments come straight from it, 16 bytes to a thread: with
// g = lane / 4 and t = lane % 4, columns 8t to 8t + 7 of rows g and g + 8. That is not the order in
// which mma numbers 32 columns, but a sum does not care, and a result is stored as it was loaded.
#include <cute/arch/mma_sm80.hpp>

#include "../hopper/tile.cuh"
#include "../quant/vector.cuh"
#include "params.h"

namespace fp8lora::adapter {
namespace {

constexpr int kWarps = 8;
constexpr int kWidth = 32;  // columns or ranks that a warp loads at once

using Words = Vector<bf16>;
using Sums = float[4];  // a thread's share of 16 x 8

__device__ __forceinline__ int lane_g() { return threadIdx.x % 32 / 4; }
__device__ __forceinline__ int lane_t() { return threadIdx.x % 4; }

// The column, among 32, that mma knows as `n` when it is given word `word` of every thread.
__device__ __forceinline__ int column_of(int word, int n) { return n / 2 * 8 + 2 * word + n % 2; }

// This thread's part of 32 columns of a row, or zeros past either end.
__device__ __forceinline__ Words load_words(const Matrix& matrix, int row, int end_row, int first,
                                            int end) {
  const int column = first + kVector * lane_t();
  if (row >= end_row || column >= end) return {};
  return load(reinterpret_cast<const bf16*>(vector_at(matrix, row, column)));
}

__device__ __forceinline__ uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

class TokenMask {
 public:
  __device__ __forceinline__ TokenMask(const Dropout& dropout, uint32_t seed, int token)
      : key_(mix(seed ^ mix(token))), threshold_(dropout.threshold) {}

  // Whether the two columns in this thread's word, among the 32 from `first` on, are kept.
  __device__ __forceinline__ cute::tuple<bool, bool> keeps(int first, int word) const {
    const uint32_t bits = mix(key_ + (first / 2 + 4 * lane_t() + word) * 0x9e3779b9u);
    return {(bits & 0xffff) >= threshold_, bits >> 16 >= threshold_};
  }

  __device__ __forceinline__ void apply(Words& x, int first) const {
    CUTE_UNROLL
    for (int word = 0; word < 4; ++word) {
      const auto [low, high] = keeps(first, word);
      x.words[word] &= (low ? 0xffff : 0) | (high ? 0xffff0000 : 0);
    }
  }

 private:
  uint32_t key_, threshold_;
};

// d += a @ b over a depth of 16, in two halves. `upper` is a's row g, and `lower` row g + 8.
__device__ __forceinline__ void mma(Sums& d, uint32_t upper0, uint32_t lower0, uint32_t upper1,
                                    uint32_t lower1, uint32_t b0, uint32_t b1) {
  cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], upper0, lower0, upper1, lower1,
                                            b0, b1, d[0], d[1], d[2], d[3]);
}

// d += rows @ b^T, over the 32 columns that they hold.
__device__ __forceinline__ void multiply(Sums& d, const Words (&rows)[2], const Words& b) {
  CUTE_UNROLL
  for (int i = 0; i < 4; i += 2) {
    mma(d, rows[0].words[i], rows[1].words[i], rows[0].words[i + 1], rows[1].words[i + 1],
        b.words[i], b.words[i + 1]);
  }
}

__device__ __forceinline__ void transpose(Words& x) {
  CUTE_UNROLL
  for (uint32_t& word : x.words) word = transposed(word);
}

// Adds the warps' sums in a fixed order. Warp w gets the total of sums[w / 4][w % 4].
__device__ __forceinline__ float4 sum_over_warps(const Sums (&sums)[2][4]) {
  __shared__ float4 parts[kWarps][kWarps][32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  __syncthreads();  // an earlier call may still be reading
  CUTE_UNROLL
  for (int i = 0; i < kWarps; ++i) {
    const Sums& own = sums[i / 4][i % 4];
    parts[i][warp][lane] = {own[0], own[1], own[2], own[3]};
  }
  __syncthreads();
  float4 total = {};
  CUTE_UNROLL
  for (int i = 0; i < kWarps; ++i) {
    const float4 part = parts[warp][i][lane];
    total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
  }
  return total;
}

// A block takes 32 tokens and 32 ranks. Its warps split the columns.
__global__ void __launch_bounds__(32 * kWarps, 2)
    fp8lora_dropout_down(Matrix x, Matrix a, Matrix low, Dropout dropout, int rank_blocks) {
  const int warp = threadIdx.x / 32, token = blockIdx.x / rank_blocks * 32 + lane_g();
  const int rank = dropout.first_rank + blockIdx.x % rank_blocks * kWidth;
  const uint32_t seed = *dropout.seed;
  const TokenMask masks[] = {{dropout, seed, token},
                             {dropout, seed, token + 8},
                             {dropout, seed, token + 16},
                             {dropout, seed, token + 24}};
  Sums sums[2][4] = {};
  for (int first = 2 * kWidth * warp; first < x.columns; first += 2 * kWidth * kWarps) {
    Words xs[2][2][2], as[2][4];
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int half = i % 2, row = i / 2, column = first + kWidth * half;
      xs[half][row / 2][row % 2] = load_words(x, token + 8 * row, x.rows, column, x.columns);
      as[half][row] = load_words(a, rank + 8 * row + lane_g(), dropout.end_rank, column, x.columns);
    }
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      CUTE_UNROLL
      for (int row = 0; row < 4; ++row)
        masks[row].apply(xs[half][row / 2][row % 2], first + kWidth * half);
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) multiply(sums[i / 4][i % 4], xs[half][i / 4], as[half][i % 4]);
    }
  }
  const float4 total = sum_over_warps(sums);
  const uint32_t pairs[] = {to_bf16x2(total.x, total.y), to_bf16x2(total.z, total.w)};
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = token + warp / 4 * 16 + 8 * half, column = rank + warp % 4 * 8;
    if (row < x.rows && column < dropout.end_rank) {
      reinterpret_cast<uint32_t*>(vector_at(low, row, column))[lane_t()] = pairs[half];
    }
  }
}

// A block takes 64 columns and 32 ranks. Its warps, and the grid's last dimension, split the
// tokens.
__global__ void __launch_bounds__(32 * kWarps, 2)
    fp8lora_dropout_a_gradient(Matrix x, Matrix d_low, float* partial_sums, Dropout dropout) {
  const int warp = threadIdx.x / 32, first = blockIdx.y * 2 * kWidth;
  const int rank = dropout.first_rank + blockIdx.x * kWidth;
  const uint32_t seed = *dropout.seed;
  Sums sums[2][2][4] = {};
  for (int start = 16 * (kWarps * blockIdx.z + warp); start < x.rows;
       start += 16 * kWarps * gridDim.z) {
    Words xs[2][2], lows[2];
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int token = start + 8 * row + lane_g();
      lows[row] = load_words(d_low, token, x.rows, rank, dropout.end_rank);
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        xs[half][row] = load_words(x, token, x.rows, first + kWidth * half, x.columns);
      }
    }
    CUTE_UNROLL
    for (int row = 0; row < 2; ++row) {
      const TokenMask mask(dropout, seed, start + 8 * row + lane_g());
      transpose(lows[row]);
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        mask.apply(xs[half][row], first + kWidth * half);
        transpose(xs[half][row]);
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int half = i / 8, m = i / 4 % 2, n = i % 4;
      mma(sums[half][m][n], lows[0].words[2 * m], lows[0].words[2 * m + 1], lows[1].words[2 * m],
          lows[1].words[2 * m + 1], xs[half][0].words[n], xs[half][1].words[n]);
    }
  }
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float4 total = sum_over_warps(sums[half]);
    const float2 pairs[] = {{total.x, total.y}, {total.z, total.w}};
    const int column = first + kWidth * half + column_of(warp % 4, 2 * lane_t());
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = rank + column_of(warp / 4 * 2 + i, lane_g());
      if (row < dropout.end_rank && column < x.columns) {
        const int64_t at = (int64_t(blockIdx.z) * d_low.columns + row) * x.columns + column;
        *reinterpret_cast<float2*>(partial_sums + at) = pairs[i];
      }
    }
  }
}

// A block takes 64 columns, and each of its warps 16 tokens.
__global__ void __launch_bounds__(32 * kWarps, 2)
    fp8lora_dropout_x_gradient(Matrix d_low, Matrix a_transposed, Matrix dx, Dropout dropout,
                               int column_blocks) {
  const int first = blockIdx.x % column_blocks * 2 * kWidth;
  const int token = 16 * (blockIdx.x / column_blocks * kWarps + threadIdx.x / 32) + lane_g();
  const uint32_t seed = *dropout.seed;
  Words before[2][2];
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) {
    before[i % 2][i / 2] =
        load_words(dx, token + i / 2 * 8, dx.rows, first + i % 2 * kWidth, dx.columns);
  }
  Sums sums[2][4] = {};
  for (int rank = dropout.first_rank; rank < dropout.end_rank; rank += kWidth) {
    const Words lows[] = {load_words(d_low, token, dx.rows, rank, dropout.end_rank),
                          load_words(d_low, token + 8, dx.rows, rank, dropout.end_rank)};
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int column = first + i / 4 * kWidth + column_of(i % 4, lane_g());
      multiply(sums[i / 4][i % 4], lows,
               load_words(a_transposed, column, dx.columns, rank, dropout.end_rank));
    }
  }
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int half = i % 2, row = i / 2, column = first + half * kWidth;
    const TokenMask mask(dropout, seed, token + 8 * row);
    Words after;
    CUTE_UNROLL
    for (int word = 0; word < 4; ++word) {
      const auto [low, high] = mask.keeps(column, word);
      const float* sum = sums[half][word] + 2 * row;
      after.words[word] = to_bf16x2(before[half][row][2 * word] + (low ? sum[0] : 0.f),
                                    before[half][row][2 * word + 1] + (high ? sum[1] : 0.f));
    }
    const int own_column = column + kVector * lane_t();
    if (token + 8 * row < dx.rows && own_column < dx.columns) {
      store(reinterpret_cast<bf16*>(vector_at(dx, token + 8 * row, own_column)), after);
    }
  }
}

int rank_blocks(const Dropout& dropout) {
  return ceil_div(dropout.end_rank - dropout.first_rank, kWidth);
}

}  // namespace

void dropout_down(const Matrix& x, const Matrix& a, const Matrix& low, const Dropout& dropout,
                  cudaStream_t stream) {
  const int blocks = ceil_div(x.rows, 32) * rank_blocks(dropout);
  fp8lora_dropout_down<<<blocks, 32 * kWarps, 0, stream>>>(x, a, low, dropout,
                                                           rank_blocks(dropout));
  check_cuda(cudaGetLastError(), "launching dropout's down-projection");
}

void dropout_a_gradient(const Matrix& x, const Matrix& d_low, float* partial_sums, int splits,
                        const Dropout& dropout, cudaStream_t stream) {
  const dim3 grid(rank_blocks(dropout), ceil_div(x.columns, 2 * kWidth), splits);
  fp8lora_dropout_a_gradient<<<grid, 32 * kWarps, 0, stream>>>(x, d_low, partial_sums, dropout);
  check_cuda(cudaGetLastError(), "launching dropout's adapter gradient");
}

void dropout_x_gradient(const Matrix& d_low, const Matrix& a_transposed, const Matrix& dx,
                        const Dropout& dropout, cudaStream_t stream) {
  const int column_blocks = ceil_div(dx.columns, 2 * kWidth);
  const int blocks = column_blocks * ceil_div(dx.rows, 16 * kWarps);
  fp8lora_dropout_x_gradient<<<blocks, 32 * kWarps, 0, stream>>>(d_low, a_transposed, dx, dropout,
                                                                 column_blocks);
  check_cuda(cudaGetLastError(), "launching dropout's input gradient");
}

}  // namespace fp8lora::adapter
