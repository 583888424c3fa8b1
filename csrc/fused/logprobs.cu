// A target's log-prob from bf16 logits, its gradient and the entropy: one thread block to a token.
#include "params.h"
#include "softmax.cuh"

namespace fp8lora {
namespace {

__global__ void __launch_bounds__(Softmax::kThreads, 1)
    fp8lora_logprobs(const bf16* logits, const int64_t* targets, int vocabulary, float coldness,
                     float* chosen, float* entropy, bf16* gradient) {
  const bf16* row = row_of(logits, vocabulary);
  const Softmax softmax(row, vocabulary, coldness);
  const int64_t target = targets[blockIdx.x];
  if (threadIdx.x == 0) {
    const bool is_token = 0 <= target && target < vocabulary;
    chosen[blockIdx.x] = is_token ? softmax.logprob(row[target]) : NAN;
    entropy[blockIdx.x] = softmax.entropy();
  }
  if (!gradient) return;
  const float share = coldness / softmax.sum;
  auto fetch = [&](int column) { return load(row + column); };
  for_each_vector<4>(vocabulary, fetch, [&](int column, const Vector<bf16>& x) {
    if (column >= vocabulary) return;
    const int place = int(target) - column;
    auto slope = [&](int i) {
      return (i == place ? coldness : 0.f) - share * softmax.weight(x[i]);
    };
    store(row_of(gradient, vocabulary) + column, generate<bf16>(slope));
  });
}

}  // namespace

void logprobs(const bf16* logits, const int64_t* targets, int tokens, int vocabulary,
              float temperature, float* chosen, float* entropy, bf16* gradient,
              cudaStream_t stream) {
  if (tokens == 0) return;
  fp8lora_logprobs<<<tokens, Softmax::kThreads, 0, stream>>>(
      logits, targets, vocabulary, 1.f / temperature, chosen, entropy, gradient);
  check_cuda(cudaGetLastError(), "launching the log-prob kernel");
}

}  // namespace fp8lora
