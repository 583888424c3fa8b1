// What a warpgroup does with 64 rows of one head, in the forward and in the backward.
//
// In shared memory a head is cut into boxes of 64 columns, which lie one after another.
#pragma once

#include "../hopper/wgmma.cuh"

namespace fp8lora::attention {

constexpr int kRows = 64;  // that one warpgroup holds
constexpr int kBoxColumns = kRowBytes / 2, kBoxBytes = kRows * kRowBytes;
constexpr int kStagedBytes = 16 * kRowBytes;  // of one warp's results, on their way out
constexpr float kLog2E = 1.4426950408889634f;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// For addresses that are needed between mainloops. ptxas would compute those once, and hold them in
// registers that the mainloops need. It cannot see through a shuffle.
__device__ __forceinline__ uint32_t thread_index_anew() { return keep_in_register(threadIdx.x); }

// The same for a wgmma's descriptors, of which it would hold one for every step of the depth.
__device__ __forceinline__ int warpgroup_anew() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Which of a thread's two rows element i of an accumulator is in, and how far it is from the
// thread's first column.
__device__ constexpr int half_of(int i) { return i / 2 % 2; }
__device__ constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

// This warp's 16 of a block's rows, as operands.
template <int steps>
__device__ __forceinline__ void load_rows(const uint8_t* block, Fragment (&rows)[steps]) {
  const uint32_t thread = thread_index_anew(), row = thread / 32 % 4 * 16 + thread % 16;
  CUTE_UNROLL
  for (int step = 0; step < steps; ++step) {
    const int offset = swizzled<kRowBytes>(row, step % 4 * 2 + thread % 32 / 16);
    load_matrices<cute::SM75_U32x4_LDSM_N>(block + step / 4 * kBoxBytes + offset, rows[step]);
  }
  pin(rows);
}

// Starts block = held @ streamed^T. `held` is in shared memory, or as `load_rows` leaves it.
template <int dim, int streamed_rows, class Held>
__device__ __forceinline__ void start_scores(Accumulator<streamed_rows>& block, const Held& held,
                                             const uint8_t* streamed) {
  cute::warpgroup_arrive();
  CUTE_UNROLL
  for (int step = 0; step < dim / 16; ++step) {
    auto offset = [&](int rows) { return (step / 4 * rows * kRowBytes + step % 4 * 32) / 16; };
    const Descriptor b = descriptor(streamed) + offset(streamed_rows);
    if constexpr (std::rank_v<Held> == 2) {
      wgmma<cute::bfloat16_t, streamed_rows>(block, held[step], b, step > 0);
    } else {
      wgmma<cute::bfloat16_t, streamed_rows>(block, descriptor(held) + offset(kRows), b, step > 0);
    }
  }
  cute::warpgroup_commit_batch();
}

// Starts sums += block @ streamed, or with no `adds`, sums = block @ streamed.
template <int dim, int steps>
__device__ __forceinline__ void start_adding(Accumulator<dim>& sums, const Fragment (&block)[steps],
                                             const uint8_t* streamed, bool adds = true) {
  cute::warpgroup_arrive();
  CUTE_UNROLL
  for (int step = 0; step < steps; ++step) {
    const Descriptor b = descriptor(streamed, 16 * steps * kRowBytes) + step * kRowBytes;
    wgmma<cute::bfloat16_t, dim, Major::MN>(sums, block[step], b, adds || step > 0);
  }
  cute::warpgroup_commit_batch();
}

// An accumulator's layout is that of an A operand, so the block never leaves its registers.
template <int steps>
__device__ __forceinline__ void round_to_operand(const Accumulator<16 * steps>& block,
                                                 Fragment (&operand)[steps]) {
  CUTE_UNROLL
  for (int i = 0; i < 4 * steps; ++i)
    operand[i / 4][i % 4] = to_bf16x2(block[2 * i], block[2 * i + 1]);
  pin(operand);
}

// Stores this warp's 16 of the block's rows, each times its factor. The rows from `end` on are
// another sequence's, so this cannot be a TMA store.
template <int dim>
__device__ __forceinline__ void store_rows(const Accumulator<dim>& sums, const float (&factors)[2],
                                           uint8_t* staged, const Matrix& to, int first, int end,
                                           int head) {
  const uint32_t thread = thread_index_anew();
  const int warp = thread / 32 % 4, lane = thread % 32;
  CUTE_UNROLL
  for (int box = 0; box < dim / kBoxColumns; ++box) {
    CUTE_UNROLL
    for (int step = 0; step < 4; ++step) {
      float scaled[8];
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) scaled[i] = sums[32 * box + 8 * step + i] * factors[half_of(i)];
      store_matrices<cute::SM90_U32x4_STSM_N>(
          staged + swizzled<kRowBytes>(lane % 16, 2 * step + lane / 16), scaled);
    }
    __syncwarp();
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int own = 4 * i + lane / 8, row = first + 16 * warp + own;
      const int column = head * dim + box * kBoxColumns + lane % 8 * 8;
      const auto* chunk =
          reinterpret_cast<const uint4*>(staged + swizzled<kRowBytes>(own, lane % 8));
      if (row < end) *vector_at(to, row, column) = *chunk;
    }
    __syncwarp();
  }
}

// Calls body(item, head) for this block's share, in the same order for each of its warps. Items
// that are sorted by size are dealt out back and forth, which evens the blocks' loads with no
// counter to share.
template <class Body>
__device__ __forceinline__ void for_each_dealt(uint32_t items, uint32_t heads, Body&& body) {
  CUTE_NO_UNROLL
  for (uint32_t round = 0;; ++round) {
    const uint32_t i = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    if (i >= items * heads) return;
    body(i / heads, i % heads);
  }
}

// Calls `body` with `dim` as a constant: a power of two, from 64 to `widest`.
template <int widest, class Body>
void with_head_dim(int dim, Body&& body) {
  if (dim == widest) return body(std::integral_constant<int, widest>());
  if constexpr (widest > kBoxColumns) return with_head_dim<widest / 2>(dim, body);
  throw std::invalid_argument("fp8lora: no kernel takes heads of " + std::to_string(dim));
}

}  // namespace fp8lora::attention
