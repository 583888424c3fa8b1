// The mainloops. With P = softmax(scale * Q K^T) and dS = P * (dO V^T - delta):
//
//   dQ = scale * dS K          dK = scale * dS^T Q          dV = P^T dO
#pragma once

#include "consumer.cuh"

namespace fp8lora::attention {

// The dot products of this thread's two rows of one tile with the same rows of another.
template <class C>
__device__ __forceinline__ void dot_rows(const uint8_t* a, const uint8_t* b, float (&dots)[2]) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
  dots[0] = dots[1] = 0.f;
  CUTE_UNROLL
  for (int step = 0; step < C::kDim / 16; ++step) {
    const int offset = step / 4 * kBoxBytes + swizzled<kRowBytes>(row, step % 4 * 2 + lane / 16);
    Fragment of_a, of_b;
    load_matrices<cute::SM75_U32x4_LDSM_N>(a + offset, of_a);
    load_matrices<cute::SM75_U32x4_LDSM_N>(b + offset, of_b);
    CUTE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 x = from_bf16x2(of_a[i]), y = from_bf16x2(of_b[i]);
      dots[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, dots[i % 2]));
    }
  }
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) dots[i % 2] += __shfl_xor_sync(~0u, dots[i % 2], 1 + i / 2);
}

// What a thread knows of its two queries. The first stage holds the forward's output, from which
// this computes `delta` for both kernels.
struct OfQueries {
  float log2_sum[2], delta[2];

  template <class C>
  __device__ __forceinline__ OfQueries(Consumer<C>& c, const Work<C>& work) {
    const int64_t head_start = int64_t(work.head) * c.p.q.rows;
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      log2_sum[half] = __ldg(c.p.lse + head_start + min(c.row(work, half), work.end - 1)) * kLog2E;
    }
    c.acquire_held();
    dot_rows<C>(c.smem.stages[c.acquire_stage()][c.own_block], c.smem.held[c.own_block][1], delta);
    c.release_stage();
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = c.row(work, half);
      const bool writes = threadIdx.x % 4 == 0 && c.warpgroup == c.own_block;
      if (writes && row < work.end) c.p.delta[head_start + row] = delta[half];
    }
  }
};

// The statistic of element i's query, where queries are a block's columns.
__device__ __forceinline__ float of_column(const float* values, int i) {
  const float2 pair = reinterpret_cast<const float2*>(values)[i / 4 * 4 + threadIdx.x % 4];
  return i % 2 ? pair.y : pair.x;
}

// Q and dO would fit in registers, but ptxas 13.0 overwrites an A operand that a loop reuses.
template <class C>
__device__ __forceinline__ void query_gradient(Consumer<C>& c, const Work<C>& work) {
  const OfQueries own(c, work);
  const auto& [q, d_out] = c.smem.held[c.own_block];
  Accumulator<C::kDim> dq = {};
  pin(dq);
  CUTE_NO_UNROLL
  for (int step = 0; step < work.steps; ++step, c.release_stage()) {
    const auto& [k, v] = c.smem.stages[c.acquire_stage()];
    const int streamed = work.streamed_row(step);
    if (!work.meets_any(c.first_row(work), streamed)) continue;
    Block p, ds;
    start_scores<C::kDim, kRows>(p, q, k);
    start_scores<C::kDim, kRows>(ds, d_out, v);
    cute::warpgroup_wait<1>();
    pin(p);
    c.softmax(p, work, streamed, [&](int i) { return own.log2_sum[half_of(i)]; });
    cute::warpgroup_wait<0>();
    pin(ds);
    CUTE_UNROLL
    for (int i = 0; i < kRows / 2; ++i) ds[i] = p[i] * (ds[i] - own.delta[half_of(i)]);
    BlockOperand ds_rounded;
    round_to_operand(ds, ds_rounded);
    start_adding<C::kDim>(dq, ds_rounded, k);
    cute::warpgroup_wait<0>();
    pin(dq);
  }
  c.release_held();
  c.store(dq, c.p.scale, work, c.p.dq);
}

// Keys are the blocks' rows here, and queries their columns. Every query head of the key's group
// adds to the same registers.
template <class C>
__device__ __forceinline__ void key_gradients(Consumer<C>& c, const Work<C>& work) {
  const auto& [k, v] = c.smem.held[c.own_block];
  const int group = c.p.heads / c.p.kv_heads;
  Accumulator<C::kDim> dk = {}, dv = {};
  pin(dk);
  pin(dv);
  c.acquire_held();
  CUTE_NO_UNROLL
  for (int step = 0; step < work.steps; ++step) {
    const int streamed = work.streamed_row(step);
    const bool meets = work.meets_any(c.first_row(work), streamed);
    CUTE_NO_UNROLL
    for (int head = 0; head < group; ++head, c.release_stage()) {
      const int stage = c.acquire_stage();
      if (!meets) continue;
      const auto& [q, d_out] = c.smem.stages[stage];
      const auto& statistics = c.smem.statistics[stage];
      Block p, ds;
      start_scores<C::kDim, kRows>(p, k, q);
      start_scores<C::kDim, kRows>(ds, v, d_out);
      cute::warpgroup_wait<1>();
      pin(p);
      c.softmax(p, work, streamed, [&](int i) { return of_column(statistics.log2_sum, i); });
      cute::warpgroup_wait<0>();
      pin(ds);
      CUTE_UNROLL
      for (int i = 0; i < kRows / 2; ++i) ds[i] = p[i] * (ds[i] - of_column(statistics.delta, i));
      BlockOperand p_rounded, ds_rounded;
      round_to_operand(p, p_rounded);
      round_to_operand(ds, ds_rounded);
      start_adding<C::kDim>(dv, p_rounded, d_out);
      start_adding<C::kDim>(dk, ds_rounded, q);
      cute::warpgroup_wait<0>();
      pin(dk);
      pin(dv);
    }
  }
  c.release_held();
  c.store(dk, c.p.scale, work, c.p.dk);
  c.store(dv, 1.f, work, c.p.dv);
}

// For wide heads. The first warpgroup computes P, and from it any dV. The second computes dS, and
// from it dQ or dK. Each multiplies one of the held pair by the same one of the streamed pair.
template <class C, bool is_first, class Statistic>
__device__ __forceinline__ void half_of_wide(Consumer<C>& c, const Work<C>& work,
                                             Statistic&& statistic) {
  constexpr bool kAdds = C::kHoldsKeys || !is_first;
  const int group = C::kHoldsKeys ? c.p.heads / c.p.kv_heads : 1;
  Accumulator<C::kDim> sums = {};
  if (kAdds) pin(sums);
  CUTE_NO_UNROLL
  for (int step = 0; step < work.steps; ++step) {
    CUTE_NO_UNROLL
    for (int head = 0; head < group; ++head, c.release_stage()) {
      const int stage = c.acquire_stage();
      const auto& streamed = c.smem.stages[stage];
      auto of_query = [&](int i) { return statistic(stage, i); };
      Block block;
      start_scores<C::kDim, kRows>(block, c.smem.held[0][warpgroup_anew()], streamed[!is_first]);
      cute::warpgroup_wait<0>();
      pin(block);
      if constexpr (is_first) {
        c.softmax(block, work, work.streamed_row(step), of_query);
        c.pass(block);
      } else {
        c.receive(block, of_query);
      }
      if constexpr (kAdds) {
        BlockOperand rounded;
        round_to_operand(block, rounded);
        start_adding<C::kDim>(sums, rounded, streamed[is_first]);
        cute::warpgroup_wait<0>();
        pin(sums);
      }
    }
  }
  c.release_held();
  if constexpr (!is_first)
    c.store(sums, c.p.scale, work, C::kHoldsKeys ? c.p.dk : c.p.dq);
  else if constexpr (kAdds)
    c.store(sums, 1.f, work, c.p.dv);
}

template <class C, bool is_first>
__device__ __forceinline__ void wide_gradients(Consumer<C>& c, const Work<C>& work) {
  if constexpr (C::kHoldsKeys) {
    c.acquire_held();
    half_of_wide<C, is_first>(c, work, [&](int stage, int i) {
      const auto& statistics = c.smem.statistics[stage];
      return of_column(is_first ? statistics.log2_sum : statistics.delta, i);
    });
  } else {
    const OfQueries own(c, work);
    half_of_wide<C, is_first>(
        c, work, [&](int, int i) { return (is_first ? own.log2_sum : own.delta)[half_of(i)]; });
  }
}

}  // namespace fp8lora::attention
