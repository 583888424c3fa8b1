// The mainloops. With P = softmax(scale * Q K^T) and dS = P * (dO V^T - delta):
//
//   dQ = scale * dS K          dK = scale * dS^T Q          dV = P^T dO
#pragma once

#include "consumer.cuh"

namespace fp8lora::attention {

// What a thread knows of its two queries. It computes `delta` for both kernels, as the dot product
// of dO and the forward's output.
struct OfQueries {
  float log2_sum[2], delta[2];

  template <class C>
  __device__ __forceinline__ OfQueries(Consumer<C>& c, const Work<C>& work) {
    constexpr int kChunks = C::kDim / 32;  // of a row, in each of its four lanes
    const int64_t head_start = int64_t(work.head) * c.p.q.rows;
    const int lane = thread_index_anew() % 4;
    uint4 out[2][kChunks];
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = min(c.row(work, half), work.end - 1);
      log2_sum[half] = __ldg(c.p.lse + head_start + row) * kLog2E;
      CUTE_UNROLL
      for (int i = 0; i < kChunks; ++i)
        out[half][i] = __ldg(vector_at(c.p.out, row, work.head * C::kDim + 8 * lane) + 4 * i);
    }
    c.acquire_held();
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = c.row(work, half);
      float& sum = delta[half] = 0.f;
      CUTE_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        const uint8_t* box = c.smem.held[c.own_block][1] + i / 2 * kBoxBytes;
        const int offset = swizzled<kRowBytes>(row - c.first_row(work), i % 2 * 4 + lane);
        sum += dot(out[half][i], *reinterpret_cast<const uint4*>(box + offset));
      }
      for (int other = 1; other < 4; other *= 2) sum += __shfl_xor_sync(~0u, sum, other);
      const bool writes = lane == 0 && c.warpgroup == c.own_block && work.part == 0;
      if (writes && row < work.end) c.p.delta[head_start + row] = sum;
    }
  }

  __device__ __forceinline__ static float dot(uint4 a, uint4 b) {
    auto add = [](uint32_t a, uint32_t b, float sum) {
      const float2 x = from_bf16x2(a), y = from_bf16x2(b);
      return fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
    };
    return add(a.x, b.x, add(a.y, b.y, add(a.z, b.z, add(a.w, b.w, 0.f))));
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
    Block<C> p, ds;
    start_scores<C::kDim, C::kStreamed>(p, q, k);
    start_scores<C::kDim, C::kStreamed>(ds, d_out, v);
    c.read_mask(work, streamed);
    cute::warpgroup_wait<1>();
    pin(p);
    c.softmax(p, work, streamed, [&](int i) { return own.log2_sum[half_of(i)]; });
    cute::warpgroup_wait<0>();
    pin(ds);
    CUTE_UNROLL
    for (int i = 0; i < C::kStreamed / 2; ++i) ds[i] = p[i] * (ds[i] - own.delta[half_of(i)]);
    BlockOperand<C> ds_rounded;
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
    c.read_mask(work, streamed);
    CUTE_NO_UNROLL
    for (int head = 0; head < group; ++head, c.release_stage()) {
      const int stage = c.acquire_stage();
      if (!meets) continue;
      const auto& [q, d_out] = c.smem.stages[stage];
      const auto& statistics = c.smem.statistics[stage];
      Block<C> p, ds;
      start_scores<C::kDim, C::kStreamed>(p, k, q);
      start_scores<C::kDim, C::kStreamed>(ds, v, d_out);
      cute::warpgroup_wait<1>();
      pin(p);
      c.softmax(p, work, streamed, [&](int i) { return of_column(statistics.log2_sum, i); });
      cute::warpgroup_wait<0>();
      pin(ds);
      CUTE_UNROLL
      for (int i = 0; i < C::kStreamed / 2; ++i)
        ds[i] = p[i] * (ds[i] - of_column(statistics.delta, i));
      BlockOperand<C> p_rounded, ds_rounded;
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
  Accumulator<C::kColumns> sums = {};
  if (kAdds) pin(sums);
  CUTE_NO_UNROLL
  for (int step = 0; step < work.steps; ++step) {
    CUTE_NO_UNROLL
    for (int head = 0; head < group; ++head, c.release_stage()) {
      const int stage = c.acquire_stage();
      const auto& streamed = c.smem.stages[stage];
      auto of_query = [&](int i) { return statistic(stage, i); };
      Block<C> block;
      start_scores<C::kDim, C::kStreamed>(block, c.smem.held[0][warpgroup_anew()],
                                          streamed[!is_first]);
      if (is_first && head == 0) c.read_mask(work, work.streamed_row(step));
      cute::warpgroup_wait<0>();
      pin(block);
      if constexpr (is_first) {
        c.softmax(block, work, work.streamed_row(step), of_query);
        c.pass(block);
      } else {
        c.receive(block, of_query);
      }
      if constexpr (kAdds) {
        BlockOperand<C> rounded;
        round_to_operand(block, rounded);
        const int columns = work.part * C::kStreamed * C::kColumns * 2;
        start_adding<C::kColumns>(sums, rounded, streamed[is_first] + columns);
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
