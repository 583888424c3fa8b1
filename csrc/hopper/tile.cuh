// Tiles in shared memory: where TMA puts them, and how they get to and from registers.
#pragma once

#include <cuda_bf16.h>

#include <cute/tensor.hpp>

#include "../common.h"

namespace fp8lora {

constexpr int kRowBytes = 128;  // a row of a swizzled tile

// A thread's share of 16 rows of a tensor core's A operand, over 32 bytes of depth.
using Fragment = uint32_t[4];

// ptxas would recompute an address from the thread's index inside the mainloop, where every
// instruction counts. It cannot see through a shuffle.
__device__ __forceinline__ int keep_in_register(int value) {
  return __shfl_sync(~0u, value, threadIdx.x % 32);
}

// Through a shuffle too, or it would read the block's address from a special register each stage.
template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  const uint32_t address = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(shared_bytes), 0);
  return *static_cast<Storage*>(__cvta_shared_to_generic(address));
}

// A position in the ring of stages.
template <class C>
struct Cursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++stage == C::kStages) {
      stage = 0;
      phase ^= 1;
    }
  }
};

// Where TMA puts the 16-byte `chunk` of `row`, in a tile whose rows are swizzled at full width.
template <int row_bytes>
__device__ __forceinline__ int swizzled(int row, int chunk) {
  static_assert(row_bytes == 64 || row_bytes == 128);
  return row * row_bytes + 16 * (chunk ^ (row_bytes == 128 ? row % 8 : row / 2 % 4));
}

__device__ __forceinline__ uint32_t to_bf16x2(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const uint32_t&>(pair);
}

__device__ __forceinline__ float2 from_bf16x2(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Unlike __byte_perm, this honours a selector's top bit, which spreads the byte's sign.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Two of a word's e4m3 values, times 2^-120. `selector` sign-extends their bytes, which then move
// into bf16's fields. Subnormals come out right too.
__device__ __forceinline__ __nv_bfloat162 tiny_pair(uint32_t word, uint32_t selector) {
  const uint32_t bits = permute(word, 0, selector) << 4 & 0x87f087f0;
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

// A word from each thread of the warp is an 8 x 8 matrix of bf16.
__device__ __forceinline__ uint32_t transposed(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

template <class Instruction>
__device__ __forceinline__ void load_matrices(const uint8_t* row, uint32_t* to) {
  Instruction::copy(*reinterpret_cast<const cute::uint128_t*>(row), to[0], to[1], to[2], to[3]);
}

template <class Instruction>
__device__ __forceinline__ void store_matrices(uint8_t* row, const float* s) {
  Instruction::copy(to_bf16x2(s[0], s[1]), to_bf16x2(s[2], s[3]), to_bf16x2(s[4], s[5]),
                    to_bf16x2(s[6], s[7]), *reinterpret_cast<cute::uint128_t*>(row));
}

}  // namespace fp8lora
