// From a router's logits to each token's experts, and from those to rows sorted by expert.
#undef NDEBUG  // the assertion below is about a caller's data
#include <cassert>

#include "../launch.cuh"
#include "../quant/vector.cuh"
#include "params.h"

namespace fp8lora {
namespace {

constexpr int kTokensPerBlock = 4, kMaxSortThreads = 1024;

// Orders as a descending stable sort does: by value, with NaN the largest, then by lower index.
__device__ __forceinline__ uint64_t key_of(float logit, int expert) {
  const uint32_t bits = __float_as_uint(__fadd_rn(logit, 0.f));  // leaves one zero and one NaN
  return uint64_t(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~uint32_t(expert);
}

__device__ __forceinline__ uint64_t largest_in_warp(uint64_t key) {
  const uint32_t high = __reduce_max_sync(~0u, uint32_t(key >> 32));
  return uint64_t(high) << 32 | __reduce_max_sync(~0u, key >> 32 == high ? uint32_t(key) : 0u);
}

// Lane c ends up with the token's choice c.
template <class T>
__device__ __forceinline__ void choose_for(int64_t token, const T* row, const Choice& c) {
  const int lane = threadIdx.x % 32;
  uint64_t taken = ~uint64_t(0);
  int own = 0;
  for (int choice = 0; choice < c.choices; ++choice) {
    uint64_t best = 0;
    for (int expert = lane; expert < c.experts; expert += 32) {
      const uint64_t key = key_of(float(row[expert]), expert);
      if (key > best && (choice == 0 || key < taken)) best = key;
    }
    taken = largest_in_warp(best);
    if (lane == choice) own = ~uint32_t(taken);
  }

  const float logit = row[own], largest = __shfl_sync(~0u, logit, 0);
  const float share = lane < c.choices ? expf(logit - largest) : 0.f;
  float total = c.is_normalized ? share : 0.f;
  for (int expert = lane; !c.is_normalized && expert < c.experts; expert += 32) {
    total += expf(float(row[expert]) - largest);
  }
  total = reduce_lanes(total, 32, Sum());
  if (lane >= c.choices) return;
  c.chosen[token * c.choices + lane] = own;
  c.weights[token * c.choices + lane] = share / total;
}

// A warp takes a token.
__global__ void __launch_bounds__(32 * kTokensPerBlock) fp8lora_choose(Floats logits, Choice c) {
  await_inputs();
  const int64_t token = blockIdx.x * kTokensPerBlock + threadIdx.x / 32;
  if (token >= c.tokens) return;
  with_type(logits, [&](auto* rows) { choose_for(token, rows + token * c.logit_stride, c); });
}

__global__ void __launch_bounds__(32 * kTokensPerBlock)
    fp8lora_choose_backward(Floats logits, Choice c, const float* d_weights, float* d_logits) {
  await_inputs();
  const int64_t token = blockIdx.x * kTokensPerBlock + threadIdx.x / 32, first = token * c.choices;
  if (token >= c.tokens) return;
  const int lane = threadIdx.x % 32, choice = min(lane, c.choices - 1);
  const int own = c.chosen[first + choice];
  const float weight = c.weights[first + choice], d_weight = d_weights[first + choice];
  const float total = reduce_lanes(lane == choice ? weight * d_weight : 0.f, 32, Sum());
  float* out = d_logits + token * c.experts;
  with_type(logits, [&](auto* rows) {
    // The first choice has the largest logit, and the other experts' shares follow from its own.
    const auto* row = rows + token * c.logit_stride;
    const float largest = row[c.chosen[first]], factor = -total * c.weights[first];
    for (int expert = lane; expert < c.experts; expert += 32) {
      out[expert] = c.is_normalized ? 0.f : factor * expf(float(row[expert]) - largest);
    }
  });
  __syncwarp();
  if (lane == choice) out[own] = weight * (d_weight - total);
}

// A counting sort, in which no block waits for another. Each takes one expert and reads every
// choice twice: to count the rows before each warp's, and to number its own.
__global__ void __launch_bounds__(kMaxSortThreads) fp8lora_sort_choices(Sort s) {
  constexpr int kInFlight = 8;
  __shared__ int lower_by_warp[32], own_by_warp[32];
  await_inputs();
  const int expert = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warps = blockDim.x / 32, span = ceil_div(s.rows, blockDim.x) * 32;
  const int end = min(s.rows, (warp + 1) * span);
  auto for_each_choice = [&](auto&& use) {
    for (int first = warp * span; first < end; first += 32 * kInFlight) {
      int64_t chosen[kInFlight];
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int at = first + 32 * i + lane;
        chosen[i] = at < end ? s.chosen[at] : gridDim.x;
      }
      CUTE_UNROLL
      for (int i = 0; i < kInFlight; ++i) use(first + 32 * i + lane, chosen[i]);
    }
  };

  int lower = 0, own = 0;
  for_each_choice([&](int, int64_t chosen) {
    lower += uint64_t(chosen) < expert;
    own += chosen == expert;
  });
  lower = __reduce_add_sync(~0u, lower), own = __reduce_add_sync(~0u, own);
  if (lane == 0) lower_by_warp[warp] = lower, own_by_warp[warp] = own;
  __syncthreads();
  int next = __reduce_add_sync(
      ~0u, (lane < warps ? lower_by_warp[lane] : 0) + (lane < warp ? own_by_warp[lane] : 0));

  for_each_choice([&](int at, int64_t chosen) {
    const uint32_t matches = __ballot_sync(~0u, chosen == expert);
    if (chosen == expert) {
      const int row = next + __popc(matches & ((1u << lane) - 1));
      s.places[at] = row;
      s.choices[row] = at;
      s.tokens[row] = at / s.choices_per_token;
      s.experts[row] = expert;
    }
    next += __popc(matches);
  });
  if (threadIdx.x != blockDim.x - 1) return;
  s.ends[expert] = next;
  // A choice with no expert has no row, and later kernels would index by garbage.
  assert((expert < gridDim.x - 1 || next == s.rows) && "each choice must be an expert's number");
}

}  // namespace

void choose(Floats logits, const Choice& choice, cudaStream_t stream) {
  Grid grid{dim3(ceil_div(choice.tokens, kTokensPerBlock)), 32 * kTokensPerBlock};
  grid.has_few_tokens = choice.tokens <= kFewTokens;
  launch_early("launching the router", fp8lora_choose, grid, stream, logits, choice);
}

void choose_backward(Floats logits, const Choice& choice, const float* d_weights, float* d_logits,
                     cudaStream_t stream) {
  const Grid grid{dim3(ceil_div(choice.tokens, kTokensPerBlock)), 32 * kTokensPerBlock};
  launch_early("launching the router's backward", fp8lora_choose_backward, grid, stream, logits,
               choice, d_weights, d_logits);
}

void sort_choices(const Sort& sort, int experts, cudaStream_t stream) {
  Grid grid{dim3(experts), unsigned(std::min(32 * ceil_div(sort.rows, 128), kMaxSortThreads))};
  grid.has_few_tokens = sort.rows / int(sort.choices_per_token.value) <= kFewTokens;
  launch_early("launching the router's sort", fp8lora_sort_choices, grid, stream, sort);
}

}  // namespace fp8lora
