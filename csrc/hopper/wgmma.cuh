// CuTe's wgmma atoms over plain register arrays: A from registers, B from a swizzled tile.
#pragma once

#include "tile.cuh"

namespace fp8lora {

// A thread's share of 64 rows x `columns`. With g = lane / 4 and t = lane % 4, element 4j + 2h + e
// is row g + 8h of its warp's 16, column 8j + 2t + e.
template <int columns>
using Accumulator = float[columns / 2];

// Which of B's dimensions lies along a tile's rows: the depth (K) or the columns (MN).
using cute::GMMA::Major;

// The half of a matrix descriptor that varies. Adding n moves it on by 16n bytes.
using Descriptor = uint32_t;

// An MN-major operand that is wider than a row goes on in a second tile, `tile_bytes` further.
__device__ __forceinline__ Descriptor descriptor(const uint8_t* tile, int tile_bytes = 16) {
  return tile_bytes / 16 << 16 | (cute::cast_smem_ptr_to_uint(tile) & 0x3ffff) / 16;
}

// A tile's rows are swizzled at their full width, of 64 or 128 bytes.
template <int row_bytes = kRowBytes>
__device__ __forceinline__ uint64_t complete(Descriptor descriptor) {
  constexpr uint64_t kSwizzle = row_bytes == 128 ? 1 : 2, kEightRows = 8 * row_bytes / 16;
  return kSwizzle << 62 | kEightRows << 32 | descriptor;
}

template <class T, Major b_major, int b_row_bytes, class A, size_t... i>
__device__ __forceinline__ void issue(float* d, const A& a, Descriptor b, cute::GMMA::ScaleOut add,
                                      std::index_sequence<i...>) {
  using Shape = cute::Shape<cute::_64, cute::Int<2 * sizeof...(i)>, cute::Int<32 / sizeof(T)>>;
  if constexpr (std::is_same_v<A, Fragment>) {
    using Atom = decltype(cute::GMMA::rs_op_selector<T, T, float, Shape, Major::K, b_major>());
    Atom::fma(a[0], a[1], a[2], a[3], complete<b_row_bytes>(b), d[i]..., add);
  } else {
    using Atom = decltype(cute::GMMA::ss_op_selector<T, T, float, Shape, Major::K, b_major>());
    Atom::fma(complete(a), complete<b_row_bytes>(b), d[i]..., add);
  }
}

// 64 x `columns`, over 32 bytes of depth. `a` is a fragment or a descriptor.
template <class T, int columns, Major b_major = Major::K, int b_row_bytes = kRowBytes, class A>
__device__ __forceinline__ void wgmma(float* d, const A& a, Descriptor b, bool add = true) {
  issue<T, b_major, b_row_bytes>(d, a, b, cute::GMMA::ScaleOut(add),
                                 std::make_index_sequence<columns / 2>());
}

// Stops the compiler from moving uses of these registers across a wgmma's start or end.
template <class T, int size>
__device__ __forceinline__ void pin(T (&registers)[size]) {
  CUTE_UNROLL
  for (int i = 0; i < size; ++i) {
    if constexpr (std::is_array_v<T>) {
      pin(registers[i]);
    } else {
      cute::warpgroup_fence_operand(registers[i]);
    }
  }
}

}  // namespace fp8lora
