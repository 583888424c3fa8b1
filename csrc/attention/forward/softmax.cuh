// How attention rounds. The trainer's and the sampler's bits are equal because both run this.
//
// A sequence's keys are cut into spans, and each span into tiles, at fixed positions. A span's
// softmax starts from nothing and takes its tiles in order. The spans are then folded in order.
// A tile or a span that a query does not see changes none of its bits, so it may be skipped or not.
// Thus a result depends neither on the other queries of its block, nor on who computes each span.
//
// Every operation is spelled out, so that the compiler cannot fuse them differently in two kernels.
#pragma once

#include "../blocks.cuh"

namespace fp8lora::attention::forward {

// Below any score. Unlike minus infinity, it can be subtracted from itself.
constexpr float kNothing = -1e30f;

// A softmax is measured from its level: a score that is within 8 of its largest, in units of log 2.
// So what it has summed seldom needs rescaling.
__device__ __forceinline__ bool rises(float level, float largest) {
  return largest > __fadd_rn(level, 8.f);
}
__device__ __forceinline__ float raised(float level, float largest) {
  return rises(level, largest) ? largest : level;
}

// What two parts of a softmax are multiplied by when they are joined.
struct Weights {
  float earlier, later;

  // Subnormals are flushed, as by an addition in L2.
  __device__ __forceinline__ float operator()(float of_earlier, float of_later) const {
    float sum;
    asm("fma.rn.ftz.f32 %0, %1, %2, %3;"
        : "=f"(sum)
        : "f"(of_earlier), "f"(earlier), "f"(__fmul_rn(of_later, later)));
    return sum;
  }
};

// Of one query's scores x, in units of log 2: their level, and the sum of 2^(x - level).
struct alignas(8) Total {
  float level = kNothing, sum = 0.f;

  __device__ __forceinline__ Weights fold(const Total& span) {
    const float both = raised(level, span.level);
    const Weights weights{fast_exp2(__fsub_rn(level, both)),
                          fast_exp2(__fsub_rn(span.level, both))};
    *this = {both, weights(sum, span.sum)};
    return weights;
  }

  // Padding sees no key, and gets zeros.
  __device__ __forceinline__ float inverse() const {
    return sum == 0.f ? 0.f : __fdividef(1.f, sum);
  }
  __device__ __forceinline__ float log_sum() const { return (level + __log2f(sum)) / kLog2E; }
};

// One span's running softmax, for a thread's two rows of a block of scores.
template <int keys>
class SpanSoftmax {
 public:
  __device__ SpanSoftmax(const int (&positions)[2], int window, float scale)
      : positions_{positions[0], positions[1]}, window_(window), scale_(scale * kLog2E) {}

  // Turns the scores of the tile that starts at position `first` into weights.
  __device__ __forceinline__ void add(Accumulator<keys>& scores, int first) {
    mask(scores, first);
    float tops[8];  // many chains, so that none waits for its last link
    CUTE_UNROLL
    for (int i = 0; i < keys / 2; ++i)
      tops[i % 8] = i < 8 ? scores[i] : fmaxf(tops[i % 8], scores[i]);
    float top[2];
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float* own = tops + 2 * half;
      top[half] = __fmul_rn(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])), scale_);
    }
    has_risen_ = __any_sync(~0u, rises(totals_[0].level, top[0]) | rises(totals_[1].level, top[1]));
    if (has_risen_) {
      CUTE_UNROLL
      for (int other = 1; other < 4; other *= 2) {
        CUTE_UNROLL
        for (float& own : top) own = fmaxf(own, __shfl_xor_sync(~0u, own, other));
      }
      CUTE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float level = raised(totals_[half].level, top[half]);
        decays_[half] = fast_exp2(__fsub_rn(totals_[half].level, level));
        totals_[half] = {level, __fmul_rn(totals_[half].sum, decays_[half])};
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < keys / 2; ++i) {
      Total& total = totals_[half_of(i)];
      scores[i] = fast_exp2(__fmaf_rn(scores[i], scale_, -total.level));
      total.sum = __fadd_rn(total.sum, scores[i]);
    }
  }

  // Brings the earlier tiles' weighted values to the scale of the last tile's weights.
  template <int size>
  __device__ __forceinline__ void decay(float (&sums)[size]) const {
    if (!has_risen_) return;
    CUTE_UNROLL
    for (int i = 0; i < size; ++i) sums[i] = __fmul_rn(sums[i], decays_[half_of(i)]);
  }

  // Ends the span, and starts the next from nothing. Until now a row's four lanes summed apart.
  __device__ __forceinline__ Total close(int half) {
    Total total = totals_[half];
    CUTE_UNROLL
    for (int other = 1; other < 4; other *= 2)
      total.sum = __fadd_rn(total.sum, __shfl_xor_sync(~0u, total.sum, other));
    totals_[half] = {};
    return total;
  }

 private:
  __device__ __forceinline__ void mask(Accumulator<keys>& scores, int first) const {
    // A query sees the keys that are from 0 to window - 1 behind it.
    const int behind[2] = {positions_[0] - first, positions_[1] - first};
    const bool sees_all =
        min(behind[0], behind[1]) >= keys - 1 && max(behind[0], behind[1]) < window_;
    if (__all_sync(~0u, sees_all)) return;
    const int own_column = threadIdx.x % 4 * 2;
    CUTE_UNROLL
    for (int i = 0; i < keys / 2; ++i) {
      const uint32_t distance = behind[half_of(i)] - own_column - column_of(i);
      if (distance >= uint32_t(window_)) scores[i] = -INFINITY;
    }
  }

  const int positions_[2], window_;
  const float scale_;
  Total totals_[2];
  float decays_[2];
  bool has_risen_;  // in any of the warp's rows. Otherwise each decay would be 1
};

}  // namespace fp8lora::attention::forward
