// For kernels that work head by head. A head lies across adjacent lanes, eight values to each, and
// a thread keeps its place within the head from one vector to the next.
#pragma once

#include "../quant/row_kernel.cuh"

namespace fp8lora {

// A head may be shorter than its lanes. Those past its end hold zeros.
template <int lanes>
struct HeadLane {
  static constexpr int kHeadsInWarp = 32 / lanes;

  const int dim, offset = threadIdx.x % lanes * kVector;

  __device__ __forceinline__ bool is_real() const { return offset < dim; }

  // This lane's place in a row of heads. Past a head's end, that is past the end of any row.
  __device__ __forceinline__ int column(int head) const {
    return is_real() ? head * dim + offset : 1 << 30;
  }

  // Of a value from each of the head's lanes. The whole warp must call it.
  __device__ __forceinline__ float head_mean(float own_sum) const {
    return __fdividef(reduce_lanes(own_sum, lanes, Sum()), dim);
  }
};

template <class A, class B>
__device__ __forceinline__ float dot(const Vector<A>& a, const Vector<B>& b) {
  float total = 0.f;
  CUTE_UNROLL
  for (int i = 0; i < kVector; ++i) total = fmaf(a[i], b[i], total);
  return total;
}

// Calls `body` with the fewest lanes that hold a head, as a constant.
template <class Body>
void with_lanes(int dim, Body&& body) {
  if (dim <= 64) return body(std::integral_constant<int, 8>());
  if (dim <= 128) return body(std::integral_constant<int, 16>());
  body(std::integral_constant<int, 32>());
}

}  // namespace fp8lora
