// A target's log-prob from bf16 logits, its gradient and the entropy: one thread block to a token.
#include "gate.cuh"
#include "params.h"
#include "softmax.cuh"

namespace fp8lora {
namespace {

// cap * tanh(x / cap), by way of the sigmoid: the hardware's own tanh has only 11 bits.
struct Capped {
  float cap, inverse;

  __device__ __forceinline__ float operator()(float x) const {
    return cap * fmaf(2.f, sigmoid(2.f * inverse * x), -1.f);
  }
  __device__ __forceinline__ Vector<float> operator()(const Vector<bf16>& x) const {
    return generate<float>([&](int i) { return (*this)(x[i]); });
  }
  __device__ __forceinline__ float slope(float logit) const {
    return 1.f - logit * inverse * (logit * inverse);
  }
};

template <class Logits>
__global__ void __launch_bounds__(Softmax::kThreads, 1)
    fp8lora_logprobs(const bf16* logits, const int64_t* targets, int vocabulary, float coldness,
                     Logits logits_of, float* chosen, float* entropy, bf16* gradient) {
  const bf16* row = row_of(logits, vocabulary);
  const Softmax softmax(row, vocabulary, coldness, logits_of);
  const int64_t target = targets[own_token()];
  if (threadIdx.x == 0) {
    const bool is_token = 0 <= target && target < vocabulary;
    chosen[own_token()] = is_token ? softmax.logprob(logits_of(float(row[target]))) : NAN;
    entropy[own_token()] = softmax.entropy();
  }
  if (!gradient) return;
  const float share = coldness / softmax.sum;
  auto fetch = [&](int column) { return load(row + column); };
  for_each_vector<4>(vocabulary, fetch, [&](int column, const Vector<bf16>& stored) {
    if (column >= vocabulary) return;
    const auto x = logits_of(stored);
    const int place = int(target) - column;
    auto slope = [&](int i) {
      return ((i == place ? coldness : 0.f) - share * softmax.weight(x[i])) * logits_of.slope(x[i]);
    };
    store(row_of(gradient, vocabulary) + column, generate<bf16>(slope));
  });
}

}  // namespace

void logprobs(const bf16* logits, const int64_t* targets, int tokens, int vocabulary,
              float temperature, float cap, float* chosen, float* entropy, bf16* gradient,
              cudaStream_t stream) {
  if (tokens == 0) return;
  auto launch = [&](auto logits_of) {
    fp8lora_logprobs<<<tokens, Softmax::kThreads, 0, stream>>>(
        logits, targets, vocabulary, 1.f / temperature, logits_of, chosen, entropy, gradient);
  };
  cap ? launch(Capped{cap, 1.f / cap}) : launch(Unchanged{});
  check_cuda(cudaGetLastError(), "launching the log-prob kernel");
}

}  // namespace fp8lora
