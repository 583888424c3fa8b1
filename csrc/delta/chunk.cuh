// One head's chunk of 16 tokens, and all that can be known of it without the state S.
//
// With q and k of unit length, strengths b, and decays whose running product is y:
//
//   lower[i][j]  = y[i] / y[j] * k[i] . k[j] * b[j]    for j < i
//   scores[i][j] = y[i] / y[j] * q[i] . k[j] * b[j]    for j <= i
//   errors       = inverse(I + lower) (v - y k S)
//   output       = y q S + scores errors
//   next S       = y[15] S + (y[15] / y * b * k)^T errors
//
// No row depends on a later one, so a chunk that is redone with more rows repeats its bits. q and k
// stay as they were given: their norms are folded into the factors of each row.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "../elementwise/gate.cuh"
#include "../launch.cuh"
#include "../quant/vector.cuh"
#include "params.h"
#include "square.cuh"

namespace fp8lora::delta {

static_assert(kChunk == kSide);
constexpr int kSquares = kDim / kSide;  // along a head. A thread block has a warp for each.
constexpr int kThreads = 32 * kSquares;
constexpr float kNormEpsilon = 1e-6f;

using Heads = Strip<kSquares>;  // a chunk's tokens by a head's features

// A thread block's work. Its places count from the boundary at which its source has the state.
struct Work : Sequence {
  int head, redone, end;
  int settled_chunks;  // No row of these can be taken back.

  __device__ Work(const Rule& rule, int head)
      : Sequence(rule.sequences[blockIdx.x]), head(head), redone(position % kChunk) {
    if (rule.drafts > 0 && rows > 0 && position >= kChunk) {  // The state may be a chunk behind.
      const bool is_odd = float(open_rows(rule, source)->parity);
      if (is_odd != position / kChunk % 2) redone += kChunk;
    }
    end = redone + rows;
    settled_chunks = (end - min(rows - 1, rule.drafts)) / kChunk;
  }

  __device__ Work of_later_head(int distance) const {
    Work other = *this;
    other.head += distance;
    return other;
  }

  __device__ int chunks() const { return ceil_div(end, kChunk); }
  __device__ bool is_new(int place) const { return redone <= place && place < end; }
  __device__ int64_t token(int place) const { return first + place - redone; }

  // This head's part of a tensor that has `size` elements for each.
  template <class T>
  __device__ T* in(const Strided<T>& tensor, int64_t row, int size) const {
    return tensor[row] + head * size;
  }

  __device__ OpenRow* open_rows(const Rule& rule, int page) const {
    return in(rule.open_rows, page, kChunk + rule.drafts);
  }

  // Where a chunk's first state is in `Rule::images`, if each head has a thread block.
  __device__ int64_t image(int chunk) const {
    return ((first / kChunk + 2 * int64_t(index) + chunk) * gridDim.y + head) * kDim * kDim;
  }
};

// A thread's share of a state's worth of squares, which lie in memory as they do in registers.
template <class T>
__device__ __forceinline__ T& own_share(T* all, int square) {
  return all[square * kThreads + threadIdx.x];
}

// Starts one warp's copy of 16 heads. Row r comes from `place(r)`, or is zero if that is null.
template <class Place>
__device__ __forceinline__ void fetch_heads(Heads& to, const void* valid_address, Place&& place) {
  using Copy = cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>;
  CUTE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = row_at(2 * half), first = lane() % 4;  // Four lanes share it.
    const void* own = place(row);
    const auto* from = static_cast<const uint4*>(own ? own : valid_address) + first;
    CUTE_UNROLL
    for (int i = 0; i < kDim / kVector; i += 4)
      Copy::copy(from[i], reinterpret_cast<uint4*>(to.rows[row])[first + i], own != nullptr);
  }
}

// `x` or zero. The compiler would branch around all that goes into `x`, element by element.
__device__ __forceinline__ float chosen(bool is_wanted, float x) {
  asm volatile("" : "+f"(x));
  return is_wanted ? x : 0.f;
}

struct Chunk {
  Heads q, k, v;
  Strip<1> scores, inverse;
  float lower[kChunk][kChunk];
  float log_decay[kChunk];  // log y
  float q_norm[kChunk], k_norm[kChunk], strength[kChunk];
  float asks[kChunk], recalls[kChunk], writes[kChunk];  // of q S, k S and k^T errors
  Logits logits[kChunk];

  // One warp calls it.
  __device__ __forceinline__ void prepare(const Rule& rule, const Work& work, int chunk) {
    const bf16 log_rate = rule.log_rate[work.head], decay_bias = rule.decay_bias[work.head];
    const Logits own = fetch(rule, work, chunk);
    const int row = lane() % kChunk;
    const float x = float(own.decay) + float(decay_bias);
    float sum = -expf(float(log_rate)) * (x > 20.f ? x : log1pf(expf(x)));
    CUTE_UNROLL
    for (int distance = 1; distance < kChunk; distance *= 2) {
      const float earlier = __shfl_up_sync(~0u, sum, distance, kChunk);
      if (row >= distance) sum += earlier;
    }
    if (lane() < kChunk) {
      logits[row] = own;
      log_decay[row] = sum;
      strength[row] = sigmoid(float(own.strength));
    }
    cute::cp_async_fence();
    cute::cp_async_wait<0>();
    __syncwarp();
    relate_tokens();
    __syncwarp();
    if (lane() >= kChunk) return;
    asks[row] = __expf(sum) * q_norm[row];
    recalls[row] = __expf(sum) * k_norm[row];
    writes[row] = weight(kChunk - 1, row);
    invert_column(row);
  }

  // What token j's key, as given, is multiplied by in the state that token i reads.
  __device__ __forceinline__ float weight(int i, int j) const {
    return __expf(log_decay[i] - log_decay[j]) * (strength[j] * k_norm[j]);
  }

  __device__ __forceinline__ float decay() const { return __expf(log_decay[kChunk - 1]); }

  // `products` by their weights and their rows' `norms`, where j + gap <= i.
  __device__ __forceinline__ Sums causal(const Sums& products, const float* norms, int gap) const {
    return sums_of([&](int n) {
      const int i = row_at(n), j = column_at(n);
      return chosen(j + gap <= i, products[n] * norms[i] * weight(i, j));
    });
  }

  // These hold a warp's 16 value features as rows. `state(j)` has the jth 16 key features.
  template <class State>
  __device__ __forceinline__ Sums read(State&& state, const Heads& with) const {
    Sums result;
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) result.add(state(j), with.at(j));
    return result;
  }

  template <class State>
  __device__ __forceinline__ Sums errors(State&& state) const {
    const Sums known = read(state, k);
    const Square values = v.flipped_at(warp());
    const auto missing = [&](int i) { return fmaf(-recalls[column_at(i)], known[i], values[i]); };
    return Sums().add(rounded(sums_of(missing)), inverse.at(0));
  }

 private:
  // Starts to copy q, k and v, and returns the logits of this lane's row.
  __device__ __forceinline__ Logits fetch(const Rule& rule, const Work& work, int chunk) {
    const int key_column = work.head / rule.heads_per_key * kDim;
    const OpenRow* open = work.open_rows(rule, work.source) + chunk * kChunk;
    auto given = [&](const Strided<const bf16>& x, int row, int column) {
      const int place = chunk * kChunk + row;
      return work.is_new(place) ? x[work.token(place)] + column : nullptr;
    };
    auto is_redone = [&](int row) { return chunk * kChunk + row < work.redone; };
    fetch_heads(q, rule.q.data, [&](int row) { return given(rule.q, row, key_column); });
    fetch_heads(k, rule.q.data, [&](int row) {
      return is_redone(row) ? open[row].k : given(rule.k, row, key_column);
    });
    fetch_heads(v, rule.q.data, [&](int row) {
      return is_redone(row) ? open[row].v : given(rule.v, row, work.head * kDim);
    });
    const int row = lane() % kChunk;
    if (is_redone(row)) return open[row].logits;
    if (const bf16* decay = given(rule.decay, row, work.head)) {
      return {*decay, *given(rule.strength, row, work.head)};
    }
    return {bf16(-INFINITY), bf16(-INFINITY)};  // It neither decays nor writes.
  }

  __device__ __forceinline__ void relate_tokens() {
    Sums qq, qk, kk;
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) {
      const Square queries = q.at(j), keys = k.at(j);
      qq.add(queries, queries), qk.add(queries, keys), kk.add(keys, keys);
    }
    if (const int row = row_at(0); row / 2 == lane() % 4) {  // It has two of the diagonal.
      CUTE_UNROLL
      for (int n : {0, 6}) {
        q_norm[row_at(n)] = rsqrtf(((row % 2 ? qq[n + 1] : qq[n]) + kNormEpsilon) * kDim);
        k_norm[row_at(n)] = rsqrtf((row % 2 ? kk[n + 1] : kk[n]) + kNormEpsilon);
      }
    }
    __syncwarp();
    const Sums asked = causal(qk, q_norm, 0), below = causal(kk, k_norm, 1);
    scores.put(0, rounded(asked));
    CUTE_UNROLL
    for (int n = 0; n < 8; ++n) lower[row_at(n)][column_at(n)] = below[n];
  }

  // By forward substitution, in fp32.
  __device__ __forceinline__ void invert_column(int j) {
    float column[kChunk];
    CUTE_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      column[i] = i == j;
      CUTE_UNROLL
      for (int m = 0; m < i; ++m) column[i] = fmaf(-lower[i][m], column[m], column[i]);
      inverse.rows[i][j] = bf16(column[i]);
    }
  }
};

}  // namespace fp8lora::delta
