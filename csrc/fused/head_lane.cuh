// For kernels that work head by head. A head lies across adjacent lanes, eight values to each, and
// a thread keeps its place within the head from one vector to the next.
#pragma once

#include "../quant/row_kernel.cuh"

namespace fp8lora {

// Heads are walked as if they had 64, 128 or 256 values. The lanes past a head's end hold zeros.
class HeadLane {
 public:
  __device__ explicit HeadLane(int dim)
      : dim(dim),
        log_padded(dim <= 64 ? 6 : 7 + (dim > 128)),
        offset(threadIdx.x * kVector % (1 << log_padded)) {}

  // Calls `use(head, fetch(head))`, as `for_each_vector` does: `head` may be past the last.
  template <int unroll, class Fetch, class Use>
  __device__ __forceinline__ void for_each_head(int heads, Fetch&& fetch, Use&& use) const {
    for_each_vector<unroll>(
        heads << log_padded,
        [&](int place) { return is_real() ? fetch(place >> log_padded) : decltype(fetch(0)){}; },
        [&](int place, const auto& fetched) { use(place >> log_padded, fetched); });
  }

  __device__ __forceinline__ bool is_real() const { return offset < dim; }

  // This lane's place in a row of heads. Past a head's end, that is past the end of any row.
  __device__ __forceinline__ int column(int head) const {
    return is_real() ? head * dim + offset : 1 << 30;
  }

  template <class F>
  __device__ __forceinline__ static float sum(F&& f) {
    float total = 0.f;
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) total += f(i);
    return total;
  }

  // Of `f(i)` over the head. The whole warp must call it.
  template <class F>
  __device__ __forceinline__ float mean(F&& f) const {
    return reduce_lanes(sum(f), (1 << log_padded) / kVector, Sum()) * __frcp_rn(dim);
  }

  const int dim, log_padded, offset;
};

}  // namespace fp8lora
