// The delta rule's forward, for the trainer and the sampler alike. `chunk.cuh` has its arithmetic.
//
// A thread block takes one head of one sequence, in rounds of a few chunks. First each chunk is
// prepared by a warp of its own. After a barrier every warp walks through them all, with 16 value
// features of the state in its registers. A second barrier frees the chunks for the next round.
//
// Preparing takes longer than reading a state. So in a large step that decodes, a block takes a few
// heads, and a round has the chunks of one after another.
#include <algorithm>

#include "chunk.cuh"

namespace fp8lora::delta {
namespace {

constexpr int kChunksOfTwo = 6;  // in a round, if two thread blocks are to share a multiprocessor

// A page holds the fp32 state as two planes of 16 bits: its nearest bf16, which is all that the
// tensor cores read, and the rest. So a step that closes no chunk reads one, and writes neither.
class State {
 public:
  __device__ __forceinline__ Square image(int j) const {
    // The last bit breaks ties away from zero, so that the rest fits in 16 bits with a sign.
    return rounded(sums_of([&](int i) { return __int_as_float(__float_as_int(sums_[j][i]) | 1); }));
  }

  __device__ __forceinline__ static void prefetch(const float* page, bool is_whole) {
    constexpr int kLine = kRowBytes / sizeof(float);
    fp8lora::prefetch(page + threadIdx.x * kLine);
    if (is_whole) fp8lora::prefetch(page + (kThreads + threadIdx.x) * kLine);
  }

  __device__ __forceinline__ void load(const float* page, bool is_whole) {
    const auto* planes = reinterpret_cast<const Square*>(page);
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) {
      const Square high = own_share(planes, j);
      const Square low = is_whole ? own_share(planes, kSquares + j) : Square{};
      sums_[j] = sums_of([&](int i) {
        return __uint_as_float(__float_as_uint(high[i]) + (__float_as_int(low[i]) >> 16));
      });
    }
  }

  __device__ __forceinline__ void store(float* page) const {
    auto* planes = reinterpret_cast<Square*>(page);
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) {
      own_share(planes, j) = image(j);
      own_share(planes, kSquares + j) = rest(j);
    }
  }

  __device__ __forceinline__ void close(const Chunk& chunk, const Sums& errors) {
    const Square written = rounded(scaled_columns(errors, chunk.writes));
    const float decay = chunk.decay();
    CUTE_UNROLL
    for (int j = 0; j < kSquares; ++j) {
      sums_[j] = sums_of([&](int i) { return sums_[j][i] * decay; });
      sums_[j].add(written, chunk.k.flipped_at(j));
    }
  }

 private:
  __device__ __forceinline__ Square rest(int j) const {
    auto bits = [&](int i) { return __float_as_uint(sums_[j][i]); };
    Square result;
    CUTE_UNROLL
    for (int w = 0; w < 4; ++w) result.words[w] = permute(bits(2 * w), bits(2 * w + 1), 0x5410);
    return result;
  }

  Sums sums_[kSquares];
};

__device__ __forceinline__ void keep_rows(const Chunk& chunk, int first, int end, OpenRow* open) {
  const int row = threadIdx.x / 16, column = threadIdx.x % 16 * 8;
  if (row < first || row >= end) return;
  auto copy = [&](bf16* to, const Heads& from) {
    *reinterpret_cast<uint4*>(to + column) = reinterpret_cast<const uint4&>(from.rows[row][column]);
  };
  copy(open[row].k, chunk.k), copy(open[row].v, chunk.v);
  if (column == 0) open[row].logits = chunk.logits[row];
}

struct Plan {
  int round;  // chunks that shared memory holds
  int heads;  // of a thread block
};

// The rows after a sequence's own, up to the next one's.
__device__ __forceinline__ void zero_padding(const Rule& rule, const Work& work, const Output& out,
                                             int heads) {
  const bool is_last = blockIdx.x + 1 == gridDim.x;
  const int end = is_last ? out.padded_tokens : rule.sequences[blockIdx.x + 1].first;
  for (int token = work.first + work.rows + warp(); token < end; token += kSquares) {
    auto* vectors = reinterpret_cast<uint4*>(work.in(out.rows, token, kDim));
    for (int i = lane(); i < heads * kDim / kVector; i += 32) vectors[i] = {};
  }
}

// An open row is read before the barrier that precedes its being written, and a thread reads only
// that share of a state which it writes. So the source may be the destination.
template <bool writes_images, bool has_several_heads>
__global__ void __launch_bounds__(kThreads, 2)
    fp8lora_delta_rule(const __grid_constant__ Rule rule, Output out, Plan plan) {
  Chunk* chunks = &shared_storage<Chunk>();
  await_inputs();
  const int heads = has_several_heads ? plan.heads : 1;
  Work work(rule, blockIdx.y * heads);
  if (out.padded_tokens) zero_padding(rule, work, out, heads);
  if (work.rows == 0) return;
  const int settled = work.settled_chunks, end_head = work.head + heads;
  const bool keeps = work.destination >= 0;
  const bool keeps_all = keeps && (settled > 0 || work.destination != work.source);
  State state;
  auto image = [&](int j) { return state.image(j); };
  auto keep_state = [&] {
    if (keeps_all) state.store(work.in(rule.states, work.destination, kDim * kDim));
  };
  auto finish_head = [&] {
    if (settled == work.chunks()) keep_state();
    if (!keeps || threadIdx.x > 0) return;
    const int taken_in = (work.position - work.redone) / kChunk + settled;
    work.open_rows(rule, work.destination)->parity = bf16(float(taken_in % 2));
  };

  const bool has_past = work.position > work.redone, needs_rest = keeps_all || work.chunks() > 1;
  auto past = [&] { return work.in(rule.states, work.source, kDim * kDim); };
  auto prefetch_past = [&](int later) {
    if (!has_past || work.head + later >= end_head) return;
    State::prefetch(past() + later * kDim * kDim, needs_rest);
  };
  prefetch_past(0);  // With more of them in flight, the chunks' own loads would wait.

  const int total = heads * work.chunks();
  for (int first = 0, index = 0; first < total; first += plan.round) {
    const int count = min(plan.round, total - first);
    if (warp() < count) {
      const int later = has_several_heads ? (index + warp()) / work.chunks() : 0;
      chunks[warp()].prepare(rule, work.of_later_head(later),
                             index + warp() - later * work.chunks());
    }
    if (first == 0 && has_past) state.load(past(), needs_rest);
    __syncthreads();

    for (const Chunk* next = chunks; next < chunks + count; ++next) {
      const Chunk& chunk = *next;
      const int start = index * kChunk;
      if (has_several_heads && index == 0) prefetch_past(1);
      if (index == settled) keep_state();
      if (index >= settled && keeps) {
        OpenRow* open = work.open_rows(rule, work.destination) + (index - settled) * kChunk;
        keep_rows(chunk, keeps_all ? 0 : work.redone - start, work.end - start, open);
      }
      const Sums errors = chunk.errors(image);
      if constexpr (writes_images) {
        auto* images = reinterpret_cast<Square*>(rule.images + work.image(index));
        CUTE_UNROLL
        for (int j = 0; j < kSquares; ++j) own_share(images, j) = image(j);
      }
      if (!writes_images || out.rows.data) {
        Sums output = scaled_columns(chunk.read(image, chunk.q), chunk.asks);
        output.add(rounded(errors), chunk.scores.at(0));
        store_rows(flipped(rounded(output)), [&](int row) -> bf16* {
          if (!work.is_new(start + row)) return nullptr;
          return work.in(out.rows, work.token(start + row), kDim) + kSide * warp();
        });
      }
      if (index < max(settled, work.chunks() - 1)) state.close(chunk, errors);
      if (++index == work.chunks() && has_several_heads && work.head + 1 < end_head) {
        finish_head();
        ++work.head, index = 0, state = {};
        if (has_past) state.load(past(), needs_rest);
      }
    }
    __syncthreads();
  }
  finish_head();
}

}  // namespace

void forward(const Rule& rule, const Output& out, int most_rows, cudaStream_t stream) {
  const int all_heads = rule.sequence_count * rule.heads;
  const bool decodes = most_rows < kChunk && !rule.images;
  int heads = decodes ? std::min(kChunksOfTwo, ceil_div(all_heads, 2 * multiprocessors())) : 1;
  while (rule.heads % heads) --heads;
  const int chunks = heads * ceil_div(kChunk - 1 + rule.drafts + most_rows, kChunk);
  const Plan plan{std::min(all_heads > multiprocessors() ? kChunksOfTwo : kSquares, chunks), heads};
  const auto kernel = rule.images  ? fp8lora_delta_rule<true, false>
                      : heads == 1 ? fp8lora_delta_rule<false, false>
                                   : fp8lora_delta_rule<false, true>;
  Grid grid{dim3(rule.sequence_count, rule.heads / heads), kThreads, plan.round * sizeof(Chunk)};
  grid.has_few_tokens = rule.sequence_count * int64_t(most_rows) <= kFewTokens;
  reserve_shared_memory(kernel, kSquares * sizeof(Chunk));
  launch_early("launching the delta rule", kernel, grid, stream, rule, out, plan);
}

}  // namespace fp8lora::delta
