// What a warpgroup does with a 64 x 64 block of scores, whichever side of it the warpgroup holds.
#pragma once

#include "config.cuh"

namespace fp8lora::attention {

using Block = Accumulator<kRows>;
using BlockOperand = Fragment[kRows / 16];

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Params& p, SharedStorage<C>& smem) : p(p), smem(smem) {}

  __device__ __forceinline__ void acquire_held() {
    smem.held_full[warpgroup].wait(held_phase_);
    held_phase_ ^= 1;
  }
  __device__ __forceinline__ void release_held() { smem.held_empty[warpgroup].arrive(); }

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
    return work.first + warpgroup * kRows;
  }
  __device__ __forceinline__ int row(const Work<C>& work, int half) const {
    return work.first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }

  // Starts block = held @ streamed^T.
  __device__ __forceinline__ static void start_scores(Block& block, const uint8_t* held,
                                                      const uint8_t* streamed) {
    cute::warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < C::kDim / 16; ++step) {
      const int offset = (step / 4 * kBoxBytes + step % 4 * 32) / 16;
      wgmma<cute::bfloat16_t, kRows>(block, descriptor(held) + offset,
                                     descriptor(streamed) + offset, step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  // Starts sums += block @ streamed.
  __device__ __forceinline__ static void start_adding(Accumulator<C::kDim>& sums,
                                                      const BlockOperand& block,
                                                      const uint8_t* streamed) {
    cute::warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < kRows / 16; ++step) {
      const Descriptor b = descriptor(streamed, kBoxBytes) + step * kRowBytes;  // 16 rows on
      wgmma<cute::bfloat16_t, C::kDim, Major::MN>(sums, block[step], b);
    }
    cute::warpgroup_commit_batch();
  }

  // Turns scores into probabilities. `log2_sum(i)` belongs to the query of element i.
  template <class Log2Sum>
  __device__ __forceinline__ void softmax(Block& block, const Work<C>& work, int streamed,
                                          Log2Sum&& log2_sum) const {
    const float scale = p.scale * kLog2E;
    CUTE_UNROLL
    for (int i = 0; i < kRows / 2; ++i) {
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(block[i]) : "f"(block[i] * scale - log2_sum(i)));
    }
    if (work.meets_all(first_row(work), streamed)) return;
    const int first_column = streamed + threadIdx.x % 4 * 2;
    CUTE_UNROLL
    for (int i = 0; i < kRows / 2; ++i) {
      const int held = row(work, i / 2 % 2), column = i / 4 * 8 + i % 2;
      if (column < work.band_start(held) - first_column ||
          column >= work.band_end(held) - first_column) {
        block[i] = 0.f;
      }
    }
  }

  // An accumulator's layout is that of an A operand, so the block never leaves its registers.
  __device__ __forceinline__ static void round(const Block& block, BlockOperand& operand) {
    CUTE_UNROLL
    for (int i = 0; i < kRows / 4; ++i)
      operand[i / 4][i % 4] = to_bf16x2(block[2 * i], block[2 * i + 1]);
    pin(operand);
  }

  // The rows after a sequence's end are another tile's, so this cannot be a TMA store.
  __device__ __forceinline__ void store(const Accumulator<C::kDim>& sums, float factor,
                                        const Work<C>& work, const Matrix& to) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint8_t* staged = smem.staged_output[warp];
    CUTE_UNROLL
    for (int box = 0; box < C::kBoxes; ++box) {
      CUTE_UNROLL
      for (int step = 0; step < 4; ++step) {
        float scaled[8];
        CUTE_UNROLL
        for (int i = 0; i < 8; ++i) scaled[i] = sums[32 * box + 8 * step + i] * factor;
        store_matrices<cute::SM90_U32x4_STSM_N>(
            staged + swizzled<kRowBytes>(lane % 16, 2 * step + lane / 16), scaled);
      }
      __syncwarp();
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int own = 4 * i + lane / 8, row = work.first + 16 * warp + own;
        const int column = work.head * C::kDim + box * kBoxColumns + lane % 8 * 8;
        const auto* chunk =
            reinterpret_cast<const uint4*>(staged + swizzled<kRowBytes>(own, lane % 8));
        if (row < work.end) *vector_at(to, row, column) = *chunk;
      }
      __syncwarp();
    }
  }

  const Params& p;
  SharedStorage<C>& smem;
  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);

 private:
  Cursor<C> at_;
  uint32_t held_phase_ = 0;
};

}  // namespace fp8lora::attention
