// Samples a token by two races: among the threads, each with the weight of the logits that it read,
// and then among the winner's logits. That takes a thousand random numbers, not one for each logit.
#include "params.h"
#include "softmax.cuh"

namespace fp8lora {
namespace {

__device__ __forceinline__ uint64_t mix(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// The fastest runner wins in proportion to its weight. Small `uniform`s decide, where fp32 is fine.
__device__ __forceinline__ float speed(float weight, uint64_t key, int runner) {
  const float bits = uint32_t(mix(key + runner * 0x9e3779b97f4a7c15) >> 32);
  const float uniform = fminf((bits + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
  return weight / -log1pf(-uniform);
}

template <int slot>
__device__ __forceinline__ int fastest(float speed, int runner) {
  const bool has_won = speed == reduce_block<slot>(speed, Max());
  return reduce_block<slot + 1>(has_won ? float(runner) : 0.f, Max());
}

template <class Logit>
__global__ void __launch_bounds__(Softmax::kThreads, 1)
    fp8lora_draw(Matrix logits, const int64_t* seeds, const int64_t* positions, float coldness,
                 Logit of_stored, int64_t* tokens, float* chosen) {
  const bf16* row = own_row(logits);
  const int vocabulary = logits.columns;
  const uint64_t key = mix(mix(seeds[own_token()]) + positions[own_token()]);
  auto logit_of = [&](float x) { return x == -INFINITY ? x : of_stored(x); };  // a cut stays
  const Softmax softmax(row, vocabulary, coldness, logit_of);
  const int thread = fastest<3>(speed(softmax.own_sum, key, ~int(threadIdx.x)), threadIdx.x);

  float best = 0.f;
  int token = 0;
  for (int i = threadIdx.x;; i += Softmax::kThreads) {
    const int column = (i / kVector * Softmax::kThreads + thread) * kVector + i % kVector;
    if (column >= vocabulary) break;
    if (const float own = speed(softmax.weight(logit_of(row[column])), key, column); own > best) {
      best = own;
      token = column;
    }
  }
  token = fastest<5>(best, token);
  if (threadIdx.x > 0) return;
  tokens[own_token()] = token;
  chosen[own_token()] = softmax.logprob(logit_of(row[token]));
}

}  // namespace

void draw(const Matrix& logits, const int64_t* seeds, const int64_t* positions, float temperature,
          float cap, int64_t* tokens, float* chosen, cudaStream_t stream) {
  if (logits.rows == 0) return;
  with_cap(cap, [&](auto logit_of) {
    fp8lora_draw<<<logits.rows, Softmax::kThreads, 0, stream>>>(
        logits, seeds, positions, 1.f / temperature, logit_of, tokens, chosen);
  });
  check_cuda(cudaGetLastError(), "launching the sampling kernel");
}

}  // namespace fp8lora
