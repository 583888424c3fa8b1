// A target's log-prob from bf16 logits, its gradient and the entropy: one thread block to a token.
#include "params.h"
#include "softmax.cuh"

namespace fp8lora {
namespace {

template <class Logit>
__global__ void __launch_bounds__(Softmax::kThreads, 1)
    fp8lora_logprobs(Matrix logits, const int64_t* targets, float coldness, Logit logit_of,
                     float* chosen, float* entropy, Matrix gradient) {
  const bf16* row = own_row(logits);
  const int vocabulary = logits.columns;
  const Softmax softmax(row, vocabulary, coldness, logit_of);
  const int64_t target = targets[own_token()];
  if (threadIdx.x == 0) {
    const bool is_token = 0 <= target && target < vocabulary;
    chosen[own_token()] = is_token ? softmax.logprob(logit_of(float(row[target]))) : NAN;
    entropy[own_token()] = softmax.entropy();
  }
  if (!gradient.data) return;
  const float share = coldness / softmax.sum;
  auto fetch = [&](int column) { return load(row + column); };
  for_each_vector<4>(vocabulary, fetch, [&](int column, const Vector<bf16>& stored) {
    if (column >= vocabulary) return;
    const int place = int(target) - column;
    auto slope = [&](int i) {
      const float x = logit_of(stored[i]);
      return ((i == place ? coldness : 0.f) - share * softmax.weight(x)) * logit_of.slope(x);
    };
    store(own_row(gradient) + column, generate<bf16>(slope));
  });
}

}  // namespace

void logprobs(const Matrix& logits, const int64_t* targets, float temperature, float cap,
              float* chosen, float* entropy, const Matrix& gradient, cudaStream_t stream) {
  if (logits.rows == 0) return;
  with_cap(cap, [&](auto logit_of) {
    fp8lora_logprobs<<<logits.rows, Softmax::kThreads, 0, stream>>>(
        logits, targets, 1.f / temperature, logit_of, chosen, entropy, gradient);
  });
  check_cuda(cudaGetLastError(), "launching the log-prob kernel");
}

}  // namespace fp8lora
