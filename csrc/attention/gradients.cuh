// The two mainloops. With P = softmax(scale * Q K^T) and dS = P * (dO V^T - delta):
//
//   dQ = scale * dS K          dK = scale * dS^T Q          dV = P^T dO
#pragma once

#include "consumer.cuh"

namespace fp8lora::attention {

template <class C>
__device__ __forceinline__ void load_fragments(const uint8_t* tile,
                                               Fragment (&fragments)[C::kDim / 16]) {
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
  CUTE_UNROLL
  for (int step = 0; step < C::kDim / 16; ++step) {
    const int offset = step / 4 * kBoxBytes + swizzled<kRowBytes>(row, step % 4 * 2 + lane / 16);
    load_matrices<cute::SM75_U32x4_LDSM_N>(tile + offset, fragments[step]);
  }
}

// The dot products of this thread's two rows of `a` with the same rows of `b`.
template <int steps>
__device__ __forceinline__ void dot_rows(const Fragment (&a)[steps], const Fragment (&b)[steps],
                                         float (&dots)[2]) {
  dots[0] = dots[1] = 0.f;
  CUTE_UNROLL
  for (int i = 0; i < 4 * steps; ++i) {
    const float2 x = from_bf16x2(a[i / 4][i % 4]), y = from_bf16x2(b[i / 4][i % 4]);
    dots[i % 2] = fmaf(x.x, y.x, fmaf(x.y, y.y, dots[i % 2]));
  }
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) dots[i % 2] += __shfl_xor_sync(~0u, dots[i % 2], 1 + i / 2);
}

// Q and dO stay in registers, which frees their tiles for the next work's. The first stage holds
// the forward's output, from which this also computes `delta` for the other kernel.
template <class C>
__device__ __forceinline__ void query_gradient(Consumer<C>& c, const Work<C>& work) {
  const int64_t head_start = int64_t(work.head) * c.p.q.rows;
  float log2_sum[2], delta[2];
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    log2_sum[half] = __ldg(c.p.lse + head_start + min(c.row(work, half), work.end - 1)) * kLog2E;
  }
  Fragment q[C::kDim / 16], d_out[C::kDim / 16], out[C::kDim / 16];
  c.acquire_held();
  load_fragments<C>(c.smem.held[c.warpgroup][0], q);
  load_fragments<C>(c.smem.held[c.warpgroup][1], d_out);
  load_fragments<C>(c.smem.stages[c.acquire_stage()][c.warpgroup], out);
  dot_rows(out, d_out, delta);
  c.release_stage();
  c.release_held();
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = c.row(work, half);
    if (threadIdx.x % 4 == 0 && row < work.end) c.p.delta[head_start + row] = delta[half];
  }

  Accumulator<C::kDim> dq = {};
  pin(dq);
  CUTE_NO_UNROLL
  for (int step = 0; step < work.steps; ++step, c.release_stage()) {
    const auto& [k, v] = c.smem.stages[c.acquire_stage()];
    const int streamed = work.streamed_row(step);
    if (!work.meets_any(c.first_row(work), streamed)) continue;
    Block p, ds;
    c.start_scores(p, q, k);
    c.start_scores(ds, d_out, v);
    cute::warpgroup_wait<1>();
    pin(p);
    c.softmax(p, work, streamed, [&](int i) { return log2_sum[i / 2 % 2]; });
    cute::warpgroup_wait<0>();
    pin(ds);
    CUTE_UNROLL
    for (int i = 0; i < kRows / 2; ++i) ds[i] = p[i] * (ds[i] - delta[i / 2 % 2]);
    BlockOperand ds_rounded;
    c.round(ds, ds_rounded);
    c.start_adding(dq, ds_rounded, k);
    cute::warpgroup_wait<0>();
    pin(dq);
  }
  c.store(dq, c.p.scale, work, c.p.dq);
}

// Keys are the blocks' rows here, and queries their columns. Every query head of the key's group
// adds to the same registers.
template <class C>
__device__ __forceinline__ void key_gradients(Consumer<C>& c, const Work<C>& work) {
  const auto& [k, v] = c.smem.held[c.warpgroup];
  const int group = c.p.heads / c.p.kv_heads;
  auto of_column = [](const float* values, int i) {
    const float2 pair = reinterpret_cast<const float2*>(values)[i / 4 * 4 + threadIdx.x % 4];
    return i % 2 ? pair.y : pair.x;
  };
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
      c.start_scores(p, k, q);
      c.start_scores(ds, v, d_out);
      cute::warpgroup_wait<1>();
      pin(p);
      c.softmax(p, work, streamed, [&](int i) { return of_column(statistics.log2_sum, i); });
      cute::warpgroup_wait<0>();
      pin(ds);
      CUTE_UNROLL
      for (int i = 0; i < kRows / 2; ++i) ds[i] = p[i] * (ds[i] - of_column(statistics.delta, i));
      BlockOperand p_rounded, ds_rounded;
      c.round(p, p_rounded);
      c.round(ds, ds_rounded);
      c.start_adding(dv, p_rounded, d_out);
      c.start_adding(dk, ds_rounded, q);
      cute::warpgroup_wait<0>();
      pin(dk);
      pin(dv);
    }
  }
  c.release_held();
  c.store(dk, c.p.scale, work, c.p.dk);
  c.store(dv, 1.f, work, c.p.dv);
}

}  // namespace fp8lora::attention
