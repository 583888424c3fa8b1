// The delta rule's backward. `chunk.cuh` has the forward's arithmetic, and its names.
//
// A thread block takes one head of one sequence, from its last chunk to its first, in rounds as the
// forward does. Each chunk has three parts, with a barrier after each of the first two:
//
// 1. A warp has 16 value features, and their part of the state's gradient in its registers. It
//    finds v's gradient, and leaves in shared memory all that must be summed over value features.
// 2. A warp has 16 key features. It finds the gradients of q and k, as if their norms were fixed,
//    and leaves each token's `Slopes`.
// 3. Summed over the warps, those correct for the norms, and give the gates' gradients.
#include "../quant/vector.cuh"
#include "chunk.cuh"

namespace fp8lora::delta {
namespace {

constexpr int kRound = 7;  // chunks: as many as fit

// The loss's derivatives by the logarithm of a factor on a token's q, or on its k in either role.
struct alignas(16) Slopes {
  float asking, recalling, writing;
};

struct Storage {
  Chunk chunks[kRound];
  Heads d_outputs[kRound];
  Heads state[kSquares], d_state[kSquares];  // value features by key features
  Heads errors, d_values;
  Slopes slopes[kSquares][kChunk];
  float end_slopes[kSquares];  // by a factor on the whole next state
};

class Backward {
 public:
  __device__ Backward(const Rule& rule, const Gradients& to, const Work& work, Storage& shared)
      : rule_(rule), to_(to), work_(work), shared_(shared) {}

  __device__ __forceinline__ void add_children() {
    if (work_.destination < 0) return;
    const auto* given = reinterpret_cast<const Sums*>(state_in(to_.d_ends, work_.destination));
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) {
      const Sums own = own_share(given, j);
      d_state_[j] = sums_of([&](int i) { return d_state_[j][i] + own[i]; });
    }
  }

  __device__ __forceinline__ void store_start() const {
    if (!to_.d_starts) return;
    auto* start = reinterpret_cast<Sums*>(state_in(to_.d_starts, blockIdx.x));
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) own_share(start, j) = d_state_[j];
  }

  __device__ __forceinline__ void through(int index, const Chunk& chunk, const Heads& d_output) {
    index_ = index;
    const float kept_slope = over_values(chunk, d_output);
    __syncthreads();
    Sums dq, dk;
    over_keys(chunk, d_output, kept_slope, dq, dk);
    __syncthreads();
    through_norms(chunk, dq, dk);
    if (warp() == 0) through_gates();
  }

 private:
  // Returns this thread's part of the slope by a factor on the state that outlasts the chunk.
  __device__ __forceinline__ float over_values(const Chunk& chunk, const Heads& d_output) {
    const auto* images = reinterpret_cast<const Square*>(rule_.images + work_.image(index_));
    if (index_ > 0) prefetch(rule_.images + work_.image(index_ - 1) + 64 * threadIdx.x);
    float slope = 0.f;
    const Sums errors = chunk.errors([&](int j) {
      const Square image = own_share(images, j);
      shared_.state[warp()].put(j, image);
      CUTE_UNROLL
      for (int i = 0; i < 8; ++i) slope = fmaf(image[i], d_state_[j][i], slope);
      return image;
    });
    shared_.errors.put(warp(), flipped(rounded(errors)));

    auto d_image = [&](int j) {
      const Square image = rounded(d_state_[j]);
      shared_.d_state[warp()].put(j, image);
      return image;
    };
    const Square d_outputs = d_output.flipped_at(warp());
    Sums d_errors = scaled_columns(chunk.read(d_image, chunk.k), chunk.writes);
    d_errors.add(d_outputs, chunk.scores.flipped_at(0));
    const Sums d_values = Sums().add(rounded(d_errors), chunk.inverse.flipped_at(0));
    const Square dv = flipped(rounded(d_values));
    shared_.d_values.put(warp(), dv);
    store(dv, to_.dv, work_.head);

    const Square asked = rounded(scaled_columns(d_outputs, chunk.asks));
    const Square recalled =
        rounded(sums_of([&](int i) { return -d_values[i] * chunk.recalls[column_at(i)]; }));
    const float decay = chunk.decay();
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) {
      d_state_[j] = sums_of([&](int i) { return d_state_[j][i] * decay; });
      d_state_[j].add(asked, chunk.q.flipped_at(j)).add(recalled, chunk.k.flipped_at(j));
    }
    return slope * decay;
  }

  __device__ __forceinline__ void over_keys(const Chunk& chunk, const Heads& d_output,
                                            float end_slope, Sums& dq, Sums& dk) {
    Sums d_scores, d_lower, asking, recalling, writing;
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) {
      const Square errors = shared_.errors.at(j), state = shared_.state[j].flipped_at(warp());
      const Square d_outputs = d_output.at(j), d_values = shared_.d_values.at(j);
      d_scores.add(d_outputs, errors), d_lower.add(d_values, errors);
      asking.add(d_outputs, state), recalling.add(d_values, state);
      writing.add(errors, shared_.d_state[j].flipped_at(warp()));
    }
    const Square q = chunk.q.at(warp()), k = chunk.k.at(warp());
    asking = sums_of([&](int i) { return asking[i] * chunk.asks[row_at(i)]; });
    recalling = sums_of([&](int i) { return recalling[i] * chunk.recalls[row_at(i)]; });
    writing = sums_of([&](int i) { return writing[i] * chunk.writes[row_at(i)]; });
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) end_slope = fmaf(k[i], writing[i], end_slope);

    // A pair of tokens has one rounded factor for both ends, so their slopes cancel as they should.
    const Square d_qk = rounded(chunk.causal(d_scores, chunk.q_norm, 0));
    const Sums lower = chunk.causal(d_lower, chunk.k_norm, 1);
    const Square d_kk = rounded(sums_of([&](int i) { return -lower[i]; }));
    const Square queries = chunk.q.flipped_at(warp()), keys = chunk.k.flipped_at(warp());
    dq = asking.add(d_qk, keys);
    recalling = sums_of([&](int i) { return -recalling[i]; }).add(d_kk, keys);
    writing.add(flipped(d_qk), queries).add(flipped(d_kk), keys);
    dk = sums_of([&](int i) { return recalling[i] + writing[i]; });

    CUTE_UNROLL
    for (int first : {0, 2}) {  // element of each of this thread's two rows
      auto dot = [&](const Square& x, const Sums& dx) {
        float sum = 0.f;
        CUTE_UNROLL
        for (int i : {first, first + 1, first + 4, first + 5}) sum = fmaf(x[i], dx[i], sum);
        return reduce_lanes(sum, 4, Sum());
      };
      const Slopes slopes{dot(q, dq), dot(k, recalling), dot(k, writing)};
      if (lane() % 4 == 0) shared_.slopes[warp()][row_at(first)] = slopes;
    }
    end_slope = reduce_lanes(end_slope, 32, Sum());
    if (lane() == 0) shared_.end_slopes[warp()] = end_slope;
  }

  __device__ __forceinline__ void through_norms(const Chunk& chunk, const Sums& dq,
                                                const Sums& dk) const {
    float along_q[2], along_k[2];
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = row_at(2 * half);
      const Slopes slopes = slopes_of(row);
      along_q[half] = slopes.asking * chunk.q_norm[row] * chunk.q_norm[row] * kDim;
      along_k[half] = (slopes.recalling + slopes.writing) * chunk.k_norm[row] * chunk.k_norm[row];
    }
    const Square q = chunk.q.at(warp()), k = chunk.k.at(warp());
    store(rounded(sums_of([&](int i) { return dq[i] - q[i] * along_q[i / 2 % 2]; })), to_.dq,
          term_);
    store(rounded(sums_of([&](int i) { return dk[i] - k[i] * along_k[i / 2 % 2]; })), to_.dk,
          term_);
  }

  // A token's decay is in every later y, and in the next state.
  __device__ __forceinline__ void through_gates() const {
    const int row = lane() % kChunk;
    const Slopes slopes = slopes_of(row);
    float sum = slopes.asking + slopes.recalling - slopes.writing;
    CUTE_UNROLL
    for (int distance = 1; distance < kChunk; distance *= 2) {
      const float later = __shfl_down_sync(~0u, sum, distance, kChunk);
      if (row + distance < kChunk) sum += later;
    }
    CUTE_UNROLL
    for (int w = 0; w < kSquares; ++w) sum += shared_.end_slopes[w];
    if (const int64_t at = head_at(row, work_.head); at >= 0 && lane() < kChunk) {
      to_.d_log_decay[at] = sum;
      to_.d_log_strength[at] = slopes.writing;
    }
  }

  __device__ __forceinline__ Slopes slopes_of(int row) const {
    Slopes total = {};
    CUTE_UNROLL
    for (int w = 0; w < kSquares; ++w) {
      const Slopes part = shared_.slopes[w][row];
      total = {total.asking + part.asking, total.recalling + part.recalling,
               total.writing + part.writing};
    }
    return total;
  }

  // Where a row's gradients go, counted in heads. It is negative past the sequence's end.
  __device__ __forceinline__ int64_t head_at(int row, int head) const {
    const int place = index_ * kChunk + row;
    if (place >= work_.end) return -1;
    const int64_t spare = to_.tokens + int64_t(work_.index) * kChunk + row;
    return (place < work_.redone ? spare : work_.token(place)) * rule_.heads + head;
  }

  __device__ __forceinline__ void store(const Square& gradient, bf16* all, int head) const {
    store_rows(gradient, [&](int row) {
      const int64_t at = head_at(row, head);
      return at < 0 ? nullptr : all + at * kDim + kSide * warp();
    });
  }

  template <class T>
  __device__ __forceinline__ T* state_in(T* states, int64_t page) const {
    return states + (page * rule_.heads + work_.head) * kDim * kDim;
  }

  const Rule& rule_;
  const Gradients& to_;
  const Work& work_;
  Storage& shared_;
  // This head's place in a row of dq or dk.
  const int term_ = work_.head % rule_.heads_per_key * (rule_.heads / rule_.heads_per_key) +
                    work_.head / rule_.heads_per_key;
  int index_ = 0;
  Sums d_state_[kSquares];
};

__global__ void __launch_bounds__(kThreads, 1)
    fp8lora_delta_rule_backward(const __grid_constant__ Rule rule, Strided<const bf16> d_out,
                                const __grid_constant__ Gradients gradients) {
  Storage& shared = shared_storage<Storage>();
  await_inputs();
  const Work work(rule, blockIdx.y);
  Backward backward(rule, gradients, work, shared);
  if (work.settled_chunks == work.chunks()) backward.add_children();

  for (int end = work.chunks(); end > 0; end -= kRound) {
    const int first = max(0, end - kRound);
    if (const int index = first + warp(); index < end) {
      fetch_heads(shared.d_outputs[warp()], d_out.data, [&](int row) {
        const int place = index * kChunk + row;
        return work.is_new(place) ? work.in(d_out, work.token(place), kDim) : nullptr;
      });
      shared.chunks[warp()].prepare(rule, work, index);
    }
    __syncthreads();
    for (int index = end - 1; index >= first; --index) {
      backward.through(index, shared.chunks[index - first], shared.d_outputs[index - first]);
      if (index == work.settled_chunks) backward.add_children();  // They redid the open chunk.
    }
    __syncthreads();
  }
  backward.store_start();
}

}  // namespace

void backward(const Rule& rule, Strided<const bf16> d_out, const Gradients& gradients,
              cudaStream_t stream) {
  const Grid grid{dim3(rule.sequence_count, rule.heads), kThreads, sizeof(Storage)};
  reserve_shared_memory(fp8lora_delta_rule_backward, sizeof(Storage));
  launch_early("launching the delta rule's backward", fp8lora_delta_rule_backward, grid, stream,
               rule, d_out, gradients);
}

}  // namespace fp8lora::delta
