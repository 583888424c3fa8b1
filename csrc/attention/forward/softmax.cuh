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

// What two parts of a softmax are multiplied by when they are joined.
struct Weights {
  float earlier, later;

  __device__ __forceinline__ float operator()(float of_earlier, float of_later) const {
    return __fmaf_rn(of_earlier, earlier, __fmul_rn(of_later, later));
  }
};

// Of one query's scores x, in units of log 2: the largest, and the sum of 2^(x - largest).
struct alignas(8) Total {
  float largest = kNothing, sum = 0.f;

  __device__ __forceinline__ Weights fold(const Total& span) {
    const float both = fmaxf(largest, span.largest);
    const Weights weights{fast_exp2(__fsub_rn(largest, both)),
                          fast_exp2(__fsub_rn(span.largest, both))};
    *this = {both, weights(sum, span.sum)};
    return weights;
  }

  // Padding sees no key, and gets zeros.
  __device__ __forceinline__ float inverse() const {
    return sum == 0.f ? 0.f : __fdividef(1.f, sum);
  }
  __device__ __forceinline__ float log_sum() const { return (largest + __log2f(sum)) / kLog2E; }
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
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float largest[2] = {scores[2 * half], scores[2 * half + 1]};
      CUTE_UNROLL
      for (int i = 4 + 2 * half; i < keys / 2; i += 4) {
        largest[0] = fmaxf(largest[0], scores[i]);
        largest[1] = fmaxf(largest[1], scores[i + 1]);
      }
      float top = fmaxf(largest[0], largest[1]);
      CUTE_UNROLL
      for (int other = 1; other < 4; other *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, other));
      top = fmaxf(totals_[half].largest, __fmul_rn(top, scale_));
      decays_[half] = fast_exp2(__fsub_rn(totals_[half].largest, top));
      totals_[half] = {top, __fmul_rn(totals_[half].sum, decays_[half])};
    }
    CUTE_UNROLL
    for (int i = 0; i < keys / 2; ++i) {
      Total& total = totals_[half_of(i)];
      scores[i] = fast_exp2(__fmaf_rn(scores[i], scale_, -total.largest));
      total.sum = __fadd_rn(total.sum, scores[i]);
    }
  }

  // Brings the earlier tiles' weighted values to the scale of the last tile's weights.
  template <int size>
  __device__ __forceinline__ void decay(float (&sums)[size]) const {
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
};

}  // namespace fp8lora::attention::forward
