// A target's log-prob from bf16 logits, its gradient and the entropy: one thread block to a token.
#include "../quant/row_kernel.cuh"
#include "params.h"

namespace fp8lora {
namespace {

// So many that the rows being read fit in L2, which then serves the second pass.
constexpr int kThreads = 1024;
// exp() of anything lower is 0. Stopping here keeps a logit of -inf from giving 0 * inf.
constexpr float kLowestExponent = -128.f;

__global__ void __launch_bounds__(kThreads, 1)
    fp8lora_logprobs(const bf16* logits, const int64_t* targets, int vocabulary, float coldness,
                     float* chosen, float* entropy, bf16* gradient) {
  const bf16* row = row_of(logits, vocabulary);
  auto fetch = [&](int column) { return load(row + column); };

  // With z = coldness * (logit - largest), `sum` adds up exp(z), and `moment` z * exp(z).
  float largest = -FLT_MAX, sum = 0.f, moment = 0.f;
  auto relative = [&](float logit) { return __expf(coldness * (logit - largest)); };
  auto exponent = [&](float logit) { return fmaxf(coldness * (logit - largest), kLowestExponent); };
  auto raise_to = [&](float bound) {
    const float before = largest;
    largest = fmaxf(largest, bound);
    moment = (moment + exponent(before) * sum) * relative(before);
    sum *= relative(before);
  };
  for_each_vector<4>(vocabulary, fetch, [&](int column, const Vector<bf16>& x) {
    if (column >= vocabulary) return;
    float top = x[0];
    CUTE_UNROLL
    for (int i = 1; i < kVector; ++i) top = fmaxf(top, x[i]);
    raise_to(top);
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      const float weight = relative(x[i]);
      sum += weight;
      moment += exponent(x[i]) * weight;
    }
  });
  raise_to(reduce_block<0>(largest, Max()));
  sum = reduce_block<1>(sum, Sum());
  moment = reduce_block<2>(moment, Sum());

  const int64_t target = targets[blockIdx.x];
  if (threadIdx.x == 0) {
    const bool is_token = 0 <= target && target < vocabulary;
    chosen[blockIdx.x] = is_token ? coldness * (float(row[target]) - largest) - logf(sum) : NAN;
    entropy[blockIdx.x] = logf(sum) - moment / sum;
  }
  if (!gradient) return;
  const float share = coldness / sum;
  for_each_vector<4>(vocabulary, fetch, [&](int column, const Vector<bf16>& x) {
    if (column >= vocabulary) return;
    const int place = int(target) - column;
    auto slope = [&](int i) { return (i == place ? coldness : 0.f) - share * relative(x[i]); };
    store(row_of(gradient, vocabulary) + column, generate<bf16>(slope));
  });
}

}  // namespace

void logprobs(const bf16* logits, const int64_t* targets, int tokens, int vocabulary,
              float temperature, float* chosen, float* entropy, bf16* gradient,
              cudaStream_t stream) {
  if (tokens == 0) return;
  fp8lora_logprobs<<<tokens, kThreads, 0, stream>>>(logits, targets, vocabulary, 1.f / temperature,
                                                    chosen, entropy, gradient);
  check_cuda(cudaGetLastError(), "launching the log-prob kernel");
}

}  // namespace fp8lora
