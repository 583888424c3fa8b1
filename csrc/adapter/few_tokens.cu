// `to_ranks` while decoding, where all that counts is latency. A block takes 16 or 32 tokens, 16
// ranks and one slab of the depth. Each warp loads its piece straight into fragments, all at once.
//
// With g = lane / 4 and t = lane % 4, a thread loads four adjacent values where mma wants two and
// two. That shuffles the 16 terms of an instruction, whose sum does not depend on their order, and
// the ranks, which are sorted on their way out.
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "../hopper/tile.cuh"
#include "../launch.cuh"
#include "../quant/vector.cuh"
#include "params.h"

namespace fp8lora::adapter {
namespace {

using Barrier = cutlass::arch::ClusterTransactionBarrier;

constexpr int kSide = 16, kThreads = 32 * Depth::kPieces, kStepsInFlight = 8;
static_assert(kThreads == kSide * kSide);

// Which of 16 loaded values mma knows as `index` in its `half`.
__device__ __forceinline__ int shuffled(int index, int half) {
  return index / 2 * 4 + 2 * half + index % 2;
}

__device__ __forceinline__ const uint2* four_at(const Matrix& matrix, int row, int column) {
  return reinterpret_cast<const uint2*>(vector_at(matrix, row, column));
}

__device__ __forceinline__ const uint2* four_at(const Weights& weights, int row, int column) {
  const int later = row - weights.first.rows;
  return later < 0 ? four_at(weights.first, row, column) : four_at(weights.second, later, column);
}

template <class From>
__device__ __forceinline__ uint2 load_four(const From& from, int row, int column, bool wanted) {
  return wanted && row < from.rows && column < from.columns ? *four_at(from, row, column) : uint2{};
}

// A `Matrix` as the factor is [features, ranks]. `Weights` are the other way round.
template <class Factor, int tokens>
__global__ void __launch_bounds__(kThreads, 2)
    fp8lora_to_ranks_for_few_tokens(Result out, Matrix x, Factor factor, Depth depth, int* signal) {
  constexpr bool is_transposed = std::is_same_v<Factor, Weights>;
  constexpr int kEights = tokens / 8, kResults = tokens * kSide;
  __shared__ float pieces[Depth::kPieces][kResults], slabs[Depth::kMaxSlabs][kResults];
  // The first block's. Unlike a cluster's barrier, it needs no fence that waits on a busy L2.
  __shared__ uint64_t slabs_are_in;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const int rank = blockIdx.x * kSide, token = blockIdx.y * tokens;
  const int start = (blockIdx.z * Depth::kPieces + warp) * depth.piece;
  const int end = min(start + depth.piece, depth.size);
  start_next_kernel();
  if (token == 0 && is_transposed) {
    for (int at = start + lane / kSide * 64; at < end; at += 128) {
      prefetch(four_at(factor, min(rank + lane % kSide, factor.rows - 1), at));
    }
  } else if (token == 0) {
    for (int row = start + lane; row < end; row += 32) prefetch(four_at(factor, row, rank));
  }
  if (threadIdx.x == 0 && blockIdx.z == 0) {
    Barrier::init(&slabs_are_in, 1);
    Barrier::arrive_and_expect_tx(&slabs_are_in, (depth.slabs - 1) * sizeof(slabs[0]));
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_arrive_relaxed();

  uint2 factors[kStepsInFlight][2], xs[kStepsInFlight][kEights];
  auto load_factors = [&](int first) {
    CUTE_UNROLL
    for (int i = 0; i < 2 * kStepsInFlight; ++i) {
      const int at = first + i / 2 * 16, half = i % 2;
      const int row = is_transposed ? rank : at, column = is_transposed ? at : rank;
      factors[i / 2][half] = load_four(factor, row + shuffled(g, half), column + 4 * t, at < end);
    }
  };
  if (signal) load_factors(start);  // it promises that they are settled
  cute::cluster_wait();
  await_previous_kernel();
  raise_signal(signal);

  float sums[kEights][4] = {};
  for (int first = start; first < end; first += 16 * kStepsInFlight) {
    if (!signal || first > start) load_factors(first);
    CUTE_UNROLL
    for (int i = 0; i < kEights * kStepsInFlight; ++i) {
      const int at = first + i / kEights * 16, eight = i % kEights;
      xs[i / kEights][eight] = load_four(x, token + 8 * eight + g, at + 4 * t, at < end);
    }
    CUTE_UNROLL
    for (int step = 0; step < kStepsInFlight; ++step) {
      const auto& [f, later] = factors[step];
      Fragment a = {f.x, later.x, f.y, later.y};
      if constexpr (!is_transposed) {
        a[0] = transposed(f.x), a[1] = transposed(f.y);
        a[2] = transposed(later.x), a[3] = transposed(later.y);
      }
      CUTE_UNROLL
      for (int eight = 0; eight < kEights; ++eight) {
        float* d = sums[eight];
        cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], a[0], a[1], a[2], a[3],
                                                  xs[step][eight].x, xs[step][eight].y, d[0], d[1],
                                                  d[2], d[3]);
      }
    }
  }

  CUTE_UNROLL
  for (int i = 0; i < 4 * kEights; ++i) {
    pieces[warp][(i / 4 * 8 + 2 * t + i % 2) * kSide + shuffled(g, i / 2 % 2)] = sums[i / 4][i % 4];
  }
  __syncthreads();
  CUTE_UNROLL
  for (int first = 0; first < kResults; first += kThreads) {
    const int own = first + threadIdx.x;
    float total = 0.f;
    for (const auto& piece : pieces) total += piece[own];
    if (blockIdx.z > 0) {
      const uint32_t place = cute::cast_smem_ptr_to_uint(&slabs[blockIdx.z][own]);
      cute::store_shared_remote(__float_as_uint(total), place,
                                cute::cast_smem_ptr_to_uint(&slabs_are_in), 0);
      continue;
    }
    const int row = token + own / kSide, column = rank + own % kSide;
    const bool is_inside = row < x.rows && column < out.columns;
    const int64_t place = row * out.stride + column;
    const float addend = out.addend && is_inside ? float(out.addend[place]) : 0.f;
    Barrier::wait(&slabs_are_in, 0);
    if (!is_inside) return;
    for (int i = 1; i < depth.slabs; ++i) total += slabs[i][own];
    if (out.addend) total = float(bf16(total)) + addend;
    with_type(out.values, [&](auto* values) { values[place] = total; });
  }
}

template <class Factor>
void launch(const Result& out, const Matrix& x, const Factor& factor, int* signal,
            cudaStream_t stream) {
  const Depth depth(x.columns);
  dim3 blocks(ceil_div(out.columns, kSide), ceil_div(x.rows, kSide), depth.slabs);
  auto kernel = fp8lora_to_ranks_for_few_tokens<Factor, kSide>;
  // Two on a multiprocessor would leave no registers for the GEMM that is to overtake them.
  if (x.rows > kSide && 2 * int(blocks.x * blocks.y * blocks.z) > multiprocessors()) {
    kernel = fp8lora_to_ranks_for_few_tokens<Factor, 2 * kSide>;
    blocks.y = ceil_div(x.rows, 2 * kSide);
  }
  launch_early("launching an adapter's product", kernel,
               {blocks, kThreads, 0, dim3(1, 1, depth.slabs), true}, stream, out, x, factor, depth,
               signal);
}

}  // namespace

void to_ranks_for_few_tokens(const Matrix& out, const Matrix& x, const Matrix& factor, int* signal,
                             cudaStream_t stream) {
  const Result result{{out.data, false}, out.columns, out.pitch / int64_t(sizeof(bf16))};
  launch(result, x, factor, signal, stream);
}

void narrow_linear(const Result& out, const Matrix& x, const Weights& weights,
                   cudaStream_t stream) {
  launch(out, x, weights, nullptr, stream);
}

}  // namespace fp8lora::adapter
