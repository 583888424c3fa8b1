// A thread block's one pass over a row of logits. The trainer and the sampler share it.
#pragma once

#include "../quant/row_kernel.cuh"
#include "gate.cuh"

namespace fp8lora {

struct Unchanged {
  __device__ __forceinline__ float operator()(float x) const { return x; }
  __device__ __forceinline__ float slope(float) const { return 1.f; }
};

// cap * tanh(x / cap), by way of the sigmoid: the hardware's own tanh has only 11 bits.
struct Capped {
  float cap, inverse;

  __device__ __forceinline__ float operator()(float x) const {
    return __fmul_rn(cap, fmaf(2.f, sigmoid(2.f * inverse * x), -1.f));
  }
  __device__ __forceinline__ float slope(float logit) const {
    return 1.f - logit * inverse * (logit * inverse);
  }
};

// A cap of 0 is none.
template <class Body>
void with_cap(float cap, Body&& body) {
  cap ? body(Capped{cap, 1.f / cap}) : body(Unchanged{});
}

__device__ __forceinline__ bf16* own_row(const Matrix& matrix) {
  return reinterpret_cast<bf16*>(vector_at(matrix, own_token(), 0));
}

class Softmax {
 public:
  // So many that the rows being read fit in L2, which then serves a second pass.
  static constexpr int kThreads = 1024;

  // `logit_of` turns a value of the row into its logit. The row is padded to whole vectors.
  template <class Logit>
  __device__ __forceinline__ Softmax(const bf16* row, int vocabulary, float coldness,
                                     Logit logit_of)
      : coldness_(coldness) {
    auto fetch = [&](int column) { return load(row + column); };
    for_each_vector<4>(vocabulary, fetch, [&](int column, const Vector<bf16>& stored) {
      if (column >= vocabulary) return;
      auto x = generate<float>([&](int i) { return logit_of(stored[i]); });
      if (const int left = vocabulary - column; left < kVector) {
        x = generate<float>([&](int i) { return i < left ? x[i] : -INFINITY; });
      }
      float top = x[0];
      CUTE_UNROLL
      for (int i = 1; i < kVector; ++i) top = fmaxf(top, x[i]);
      raise_to(top);
      CUTE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        own_sum = __fadd_rn(own_sum, weight(x[i]));
        moment_ += exponent(x[i]) * weight(x[i]);
      }
    });
    raise_to(reduce_block<0>(largest_, Max()));
    sum = reduce_block<1>(own_sum, Sum());
    moment_ = reduce_block<2>(moment_, Sum());
  }

  // exp(z), where z = coldness * (logit - the largest logit).
  __device__ __forceinline__ float weight(float logit) const {
    return __expf(coldness_ * (logit - largest_));
  }
  __device__ __forceinline__ float logprob(float logit) const {
    return fmaf(coldness_, logit - largest_, -logf(sum));
  }
  __device__ __forceinline__ float entropy() const { return logf(sum) - moment_ / sum; }

  float own_sum = 0.f, sum;  // of weights: this thread's, and the row's

 private:
  // exp() of anything lower is 0. Stopping here keeps a logit of -inf from giving 0 * inf.
  __device__ __forceinline__ float exponent(float logit) const {
    return fmaxf(coldness_ * (logit - largest_), -128.f);
  }

  __device__ __forceinline__ void raise_to(float bound) {
    const float before = largest_;
    largest_ = fmaxf(largest_, bound);
    moment_ = (moment_ + exponent(before) * own_sum) * weight(before);
    own_sum = __fmul_rn(own_sum, weight(before));  // never fused, so every kernel rounds alike
  }

  const float coldness_;
  float largest_ = -FLT_MAX, moment_ = 0.f;  // the sum of z * exp(z)
};

}  // namespace fp8lora
