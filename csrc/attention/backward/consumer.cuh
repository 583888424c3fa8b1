// What a warpgroup does with a block of scores, whichever side of it the warpgroup holds.
#pragma once

#include "config.cuh"

namespace fp8lora::attention {

template <class C>
using Block = Accumulator<C::kStreamed>;
template <class C>
using BlockOperand = Fragment[C::kStreamed / 16];

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Backward& p, SharedStorage<C>& smem) : p(p), smem(smem) {}

  __device__ __forceinline__ void acquire_held() {
    smem.held_full[own_block].wait(held_phase_);
    held_phase_ ^= 1;
  }
  __device__ __forceinline__ void release_held() { smem.held_empty[own_block].arrive(); }

  // Waits for the next stage to be full, and returns its index.
  __device__ __forceinline__ int acquire_stage() {
    smem.full[at_.stage].wait(at_.phase);
    return at_.stage;
  }
  __device__ __forceinline__ void release_stage() {
    smem.empty[at_.stage].arrive();
    at_.advance();
  }

  // The warpgroup's first row, and one of this thread's two.
  __device__ __forceinline__ int first_row(const Work<C>& work) const {
    return work.first + own_block * kRows;
  }
  __device__ __forceinline__ int row(const Work<C>& work, int half) const {
    return first_row(work) + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }

  // The mask's share of the blocks that meet these streamed rows, for `softmax`.
  __device__ __forceinline__ void read_mask(const Work<C>& work, int streamed) {
    static_assert(!C::kHasMask || C::kStreamed <= 64);
    if constexpr (!C::kHasMask) return;
    const int64_t down = C::kHoldsKeys ? 1 : p.mask_pitch;
    const int64_t across = C::kHoldsKeys ? p.mask_pitch : 1;
    const bool* own = p.mask + row(work, 0) * down + (streamed + threadIdx.x % 4 * 2) * across;
    shown_ = 0;
    CUTE_UNROLL
    for (int i = 0; i < C::kStreamed / 2; ++i)
      shown_ |= uint32_t(own[8 * half_of(i) * down + column_of(i) * across]) << i;
  }

  // Turns scores into probabilities. `log2_sum(i)` belongs to the query of element i.
  template <class Log2Sum>
  __device__ __forceinline__ void softmax(Block<C>& block, const Work<C>& work, int streamed,
                                          Log2Sum&& log2_sum) const {
    const float scale = p.scale * kLog2E;
    CUTE_UNROLL
    for (int i = 0; i < C::kStreamed / 2; ++i) {
      block[i] = fast_exp2(block[i] * scale - log2_sum(i));
      if (C::kHasMask && !(shown_ >> i & 1)) block[i] = 0.f;
    }
    if (work.meets_all(first_row(work), streamed)) return;
    const int first_column = streamed + threadIdx.x % 4 * 2;
    CUTE_UNROLL
    for (int i = 0; i < C::kStreamed / 2; ++i) {
      const int held = row(work, half_of(i)), column = column_of(i);
      if (column < work.band_start(held) - first_column ||
          column >= work.band_end(held) - first_column) {
        block[i] = 0.f;
      }
    }
  }

  // With wide heads, each thread of the first warpgroup hands its probabilities to the same thread
  // of the second, which turns `dp` into the scores' gradient.
  __device__ __forceinline__ void pass(const Block<C>& block) {
    smem.passed_empty.wait(passed_phase_ ^= 1);
    CUTE_UNROLL
    for (int i = 0; i < C::kStreamed / 2; i += 4) {
      smem.passed[i / 4][threadIdx.x] = {block[i], block[i + 1], block[i + 2], block[i + 3]};
    }
    smem.passed_full.arrive();
  }
  template <class Delta>
  __device__ __forceinline__ void receive(Block<C>& dp, Delta&& delta) {
    smem.passed_full.wait(passed_phase_);
    passed_phase_ ^= 1;
    CUTE_UNROLL
    for (int i = 0; i < C::kStreamed / 2; i += 4) {
      const float4 stored = smem.passed[i / 4][threadIdx.x - 128];
      const float passed[] = {stored.x, stored.y, stored.z, stored.w};
      CUTE_UNROLL
      for (int j = 0; j < 4; ++j) dp[i + j] = passed[j] * (dp[i + j] - delta(i + j));
    }
    smem.passed_empty.arrive();
  }

  __device__ __forceinline__ void store(const Accumulator<C::kColumns>& sums, float factor,
                                        const Work<C>& work, const Matrix& to) const {
    store_rows<C::kColumns>(sums, {factor, factor}, smem.staged_output[threadIdx.x / 32], to,
                            first_row(work), work.end, work.head * C::kParts + work.part);
  }

  const Backward& p;
  SharedStorage<C>& smem;
  const int warpgroup = warpgroup_anew();
  const int own_block = C::kIsWide ? 0 : warpgroup;  // of `held`

 private:
  Cursor<C> at_;
  uint32_t held_phase_ = 0, passed_phase_ = 0;
  uint32_t shown_;  // a bit for each of this thread's scores
};

}  // namespace fp8lora::attention
