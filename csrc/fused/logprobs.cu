// A target's log-prob from bf16 logits, and its gradient: one thread block to a token.
#include "../quant/row_kernel.cuh"
#include "params.h"

namespace fp8lora {
namespace {

// So many that the rows being read fit in L2, which then serves the second pass.
constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads, 1)
    fp8lora_logprobs(const bf16* logits, const int64_t* targets, int vocabulary, float coldness,
                     float* chosen, bf16* gradient) {
  const bf16* row = row_of(logits, vocabulary);
  auto fetch = [&](int column) { return load(row + column); };

  float largest = -FLT_MAX, sum = 0.f;  // sum of exp(coldness * (logit - largest))
  auto relative = [&](float logit) { return __expf(coldness * (logit - largest)); };
  auto raise_to = [&](float bound) {
    const float before = largest;
    largest = fmaxf(largest, bound);
    sum *= relative(before);
  };
  for_each_vector<4>(vocabulary, fetch, [&](int column, const Vector<bf16>& x) {
    if (column >= vocabulary) return;
    float top = x[0];
    CUTE_UNROLL
    for (int i = 1; i < kVector; ++i) top = fmaxf(top, x[i]);
    raise_to(top);
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) sum += relative(x[i]);
  });
  raise_to(reduce_block<0>(largest, Max()));
  sum = reduce_block<1>(sum, Sum());

  const int64_t target = targets[blockIdx.x];
  if (threadIdx.x == 0) {
    const bool is_token = 0 <= target && target < vocabulary;
    chosen[blockIdx.x] = is_token ? coldness * (float(row[target]) - largest) - logf(sum) : NAN;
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
              float temperature, float* chosen, bf16* gradient, cudaStream_t stream) {
  if (tokens == 0) return;
  fp8lora_logprobs<<<tokens, kThreads, 0, stream>>>(logits, targets, vocabulary, 1.f / temperature,
                                                    chosen, gradient);
  check_cuda(cudaGetLastError(), "launching the log-prob kernel");
}

}  // namespace fp8lora
