// 16 x 16 matrices in a warp's registers. A chunk has 16 tokens, so the rule needs no other size.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "../hopper/tile.cuh"
#include "../quant/params.h"

namespace fp8lora::delta {

constexpr int kSide = 16;

__device__ __forceinline__ int lane() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp() { return threadIdx.x / 32; }

// Of a thread's eight elements, number i is in this row and column.
__device__ __forceinline__ int row_at(int i) { return lane() / 4 + i / 2 % 2 * 8; }
__device__ __forceinline__ int column_at(int i) { return lane() % 4 * 2 + i % 2 + i / 4 * 8; }

// In bf16, as the tensor cores take it.
struct alignas(16) Square {
  Fragment words;

  __device__ __forceinline__ float operator[](int i) const {
    const float2 pair = from_bf16x2(words[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }
};

// In fp32, as they give it.
struct alignas(16) Sums {
  float values[8] = {};

  __device__ __forceinline__ float operator[](int i) const { return values[i]; }

  // Adds `a` times the transpose of `b`.
  __device__ __forceinline__ Sums& add(const Square& a, const Square& b) {
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* c = values + 4 * half;
      cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(c[0], c[1], c[2], c[3], a.words[0], a.words[1],
                                                a.words[2], a.words[3], b.words[half],
                                                b.words[half + 2], c[0], c[1], c[2], c[3]);
    }
    return *this;
  }
};

template <class Element>
__device__ __forceinline__ Sums sums_of(Element&& element) {
  Sums result;
  CUTE_UNROLL
  for (int i = 0; i < 8; ++i) result.values[i] = element(i);
  return result;
}

__device__ __forceinline__ Square rounded(const Sums& x) {
  Square result;
  CUTE_UNROLL
  for (int w = 0; w < 4; ++w) result.words[w] = to_bf16x2(x[2 * w], x[2 * w + 1]);
  return result;
}

template <class X>
__device__ __forceinline__ Sums scaled_columns(const X& x, const float* factors) {
  return sums_of([&](int i) { return x[i] * factors[column_at(i)]; });
}

__device__ __forceinline__ Square flipped(const Square& x) {
  const uint32_t* w = x.words;
  return {{transposed(w[0]), transposed(w[2]), transposed(w[1]), transposed(w[3])}};
}

// Row r of `x` goes to `place(r)`, unless that is null.
template <class Place>
__device__ __forceinline__ void store_rows(const Square& x, Place&& place) {
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (auto* row = reinterpret_cast<uint32_t*>(place(row_at(2 * half)))) {
      row[lane() % 4] = x.words[half], row[lane() % 4 + 4] = x.words[half + 2];
    }
  }
}

// So many squares side by side, in shared memory. Its padding spreads a column over the banks.
template <int squares>
struct alignas(16) Strip {
  bf16 rows[kSide][kSide * squares + 8];

  __device__ __forceinline__ Square at(int square) const {
    return load<cute::SM75_U32x4_LDSM_N>(lane() % 16, kSide * square + lane() / 16 * 8);
  }

  __device__ __forceinline__ Square flipped_at(int square) const {
    const int row = lane() / 16 * 8 + lane() % 8;
    return load<cute::SM75_U16x8_LDSM_T>(row, kSide * square + lane() / 8 % 2 * 8);
  }

  __device__ __forceinline__ void put(int square, const Square& x) {
    auto& to =
        reinterpret_cast<cute::uint128_t&>(rows[lane() % 16][kSide * square + lane() / 16 * 8]);
    cute::SM90_U32x4_STSM_N::copy(x.words[0], x.words[1], x.words[2], x.words[3], to);
  }

 private:
  template <class Instruction>
  __device__ __forceinline__ Square load(int row, int column) const {
    Square result;
    load_matrices<Instruction>(reinterpret_cast<const uint8_t*>(&rows[row][column]), result.words);
    return result;
  }
};

}  // namespace fp8lora::delta
