// The frame of every kernel that gives a thread block one token: it computes the token's row,
// and `RowQuantizer` adds the FP8 copy without another pass over device memory.
#pragma once

#include <algorithm>

#include "../launch.cuh"
#include "vector.cuh"

namespace fp8lora {

constexpr int kMaxRowThreads = 256;

// Calls `use(column, fetch(column))` along a row, with `unroll` fetches in flight. Whole warps
// call `use`, so it may shuffle; a thread past the row's end gets zeros, and must not store.
template <int unroll, class Fetch, class Use>
__device__ __forceinline__ void for_each_vector(int width, Fetch&& fetch, Use&& use) {
  const int stride = kVector * blockDim.x, in_warp = kVector * (threadIdx.x % 32);
  for (int first = kVector * threadIdx.x; first - in_warp < width; first += unroll * stride) {
    decltype(fetch(0)) fetched[unroll] = {};
    CUTE_UNROLL
    for (int i = 0; i < unroll; ++i) {
      if (first + i * stride < width) fetched[i] = fetch(first + i * stride);
    }
    CUTE_UNROLL
    for (int i = 0; i < unroll; ++i) {
      if (first + i * stride - in_warp < width) use(first + i * stride, fetched[i]);
    }
  }
}

// Last to first: the GEMM before this kernel went first to last, so its last rows are still in L2.
__device__ __forceinline__ int own_token() { return gridDim.x - 1 - blockIdx.x; }

template <class T>
__device__ __forceinline__ T* row_of(T* matrix, int width) {
  return matrix + int64_t(own_token()) * width;
}

// While a sampler streams a GEMM's weights, a load that misses L2 waits for microseconds.
__device__ __forceinline__ void prefetch_vector(const bf16* values, int width) {
  for (int column = 64 * threadIdx.x; column < width; column += 64 * blockDim.x) {
    prefetch(values + column);
  }
}

// Keeps the row in shared memory, as `Kept`, until its scales are known.
template <class Kept = bf16>
class RowQuantizer {
 public:
  __device__ explicit RowQuantizer(const Rows& rows) : rows_(rows) {}

  __device__ static Kept* kept() {
    extern __shared__ __align__(16) uint8_t shared_row[];
    return reinterpret_cast<Kept*>(shared_row);
  }

  __device__ __forceinline__ void add(int column, Vector<Kept> vector) {
    if (!rows_.q || column >= rows_.width) return;
    if (rows_.column_scale) {
      const Vector<float> scale = load(rows_.column_scale + column);
      const auto folded = generate<bf16>([&](int i) { return vector[i] * scale[i]; });
      if constexpr (std::is_same_v<Kept, bf16>) {
        vector = folded;
      } else {
        vector = generate<Kept>([&](int i) { return folded[i]; });
      }
    }
    if (!rows_.is_grouped) amax_ = abs_max(vector, amax_);
    store(kept() + column, vector);
  }

  // Writes part of the bf16 result, and adds it.
  __device__ __forceinline__ void write(bf16* result, int column, const Vector<bf16>& vector) {
    if (column < rows_.width) store(row_of(result, rows_.width) + column, vector);
    add(column, vector);
  }

  __device__ __forceinline__ void finish() {
    if (!rows_.q) return;
    uint8_t* q = row_of(rows_.q, rows_.width);
    auto fetch = [&](int column) { return load(kept() + column); };
    if (rows_.is_grouped) {
      __syncthreads();
      for_each_vector<1>(rows_.width, fetch, [&](int column, const Vector<Kept>& vector) {
        const float amax = reduce_lanes(abs_max(vector), kGroup / kVector, Max());
        if (column >= rows_.width) return;
        const float scale = scale_for(amax, rows_.amax_bound);
        Quantizer(scale).write(q + column, vector);
        if (column % kGroup == 0) {
          rows_.scale[int64_t(column / kGroup) * rows_.tokens + own_token()] = scale;
        }
      });
    } else {
      const float scale = scale_for(reduce_block<-1>(amax_, Max()), rows_.amax_bound);
      if (threadIdx.x == 0) rows_.scale[own_token()] = scale;
      const Quantizer quantizer(scale);
      for_each_vector<2>(rows_.width, fetch, [&](int column, const Vector<Kept>& vector) {
        if (column < rows_.width) quantizer.write(q + column, vector);
      });
    }
  }

 private:
  static constexpr int kGroup = 128;
  const Rows& rows_;
  float amax_ = 0.f;
};

template <class Kept = bf16, class... Parameters, class... Arguments>
void launch_warps(void (*kernel)(Rows, Parameters...), const Rows& rows, int warps,
                  cudaStream_t stream, Arguments... arguments) {
  if (rows.tokens == 0) return;
  Grid grid{dim3(rows.tokens), unsigned(std::min(32 * warps, kMaxRowThreads)),
            rows.width * sizeof(Kept)};
  grid.has_few_tokens = rows.tokens <= kFewTokens;
  if (grid.shared_bytes > 32 * 1024) reserve_shared_memory(kernel, 224 * 1024);
  launch_early("launching a row kernel", kernel, grid, stream, rows, arguments...);
}

// The block's size depends on the width alone, so a token's sums do not depend on its batch.
template <class Kept = bf16, class Kernel, class... Arguments>
void launch_rows(Kernel kernel, const Rows& rows, cudaStream_t stream, Arguments... arguments) {
  launch_warps<Kept>(kernel, rows, ceil_div(rows.width, 4 * 32 * kVector), stream, arguments...);
}

}  // namespace fp8lora
