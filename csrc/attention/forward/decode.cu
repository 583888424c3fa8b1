// Attention for sequences with few queries. A block takes one span of one key head, so that a long
// sequence spreads over the GPU. Its 64 rows are the piece's queries times that head's query heads:
// the span is read once for all of them.
//
// Row r belongs to warp r % 4, which alone stores it. If the row's query sees other spans too, each
// leaves its sums in scratch and counts itself in `arrivals`. The last to arrive folds them all.
// A piece that is a whole sequence has nobody to wait for.
#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "consumer.cuh"
#include "producer.cuh"

namespace fp8lora::attention::forward {
namespace {

// Two blocks share a multiprocessor, so that one loads while the other finishes, unless their
// queries take too much room.
template <int dim>
constexpr int kBlocksPerMultiprocessor = dim > 128 ? 1 : 2;
template <int dim>
constexpr int kStages = dim == 128 ? 3 : 6 - dim / 512;  // as many as then fit
template <int dim, bool fp8>
using DecodeConfig = Config<dim, true, kStages<dim>, fp8>;

// The plan may be newer than what L1 holds.
__device__ __forceinline__ int4 read_plan(const void* fields) {
  return __ldcg(static_cast<const int4*>(fields));
}

// One query and head of a piece.
struct Row {
  int head_row;  // in q and out, as matrices with a row for each head
  int position;
  int slot;  // in `arrivals`
  bool is_real;

  __device__ __forceinline__ int first_span(const Decode& p) const {
    return max(0, position + 1 - p.window) / kSpan;
  }
  __device__ __forceinline__ int spans(const Decode& p) const {
    return position / kSpan + 1 - first_span(p);
  }
};

class Work {
 public:
  __device__ __forceinline__ Work(const Decode& p, const Counts& counts, int index, int head)
      : head(head),
        p_(p),
        piece_(
            p.pieces[index < counts.pieces ? index : p.most_pieces - 1 - (index - counts.pieces)]) {
    const int4 fields = read_plan(&piece_);
    band = {fields.x, fields.y, fields.z};
    queries_ = fields.w;
  }

  // Of this warp's 16. Spare rows repeat the last query, so that they need no mask of their own.
  // Each of a head's `parts` counts as a head of its own.
  __device__ __forceinline__ Row row(int own, int parts = 1, int part = 0) const {
    const uint32_t index = 4 * own + threadIdx.x / 32 % 4;
    const int member = index / p_.group;
    const int4 query = read_plan(&piece_.queries[min(member, queries_ - 1)]);
    const int query_head = (head - member) * p_.group.value + index;
    auto among_heads = [&](int outer) { return (outer * p_.heads + query_head) * parts + part; };
    return {among_heads(query.x), query.y, among_heads(query.z), member < queries_};
  }

  Band band;
  const int head;

 private:
  const Decode& p_;
  const Piece& piece_;
  int queries_;
};

template <int dim>
__device__ __forceinline__ uint32_t* pairs_of_result(const Decode& p, int head_row) {
  return static_cast<uint32_t*>(p.out.data) + int64_t(head_row) * (dim / 2);
}

// So many `lanes` fold one row's spans, in order. They load several at once: each comes from L2.
// Past the last they fold empty ones, since a branch would put each load off until its turn.
template <int dim, int lanes>
struct Folding {
  static constexpr int kRowsAtOnce = 32 / lanes, kPairs = dim / 2 / lanes;
  static constexpr int kAtOnce = lanes < 32 ? 64 / kPairs : dim > 128 ? 8 : 16;

  __device__ __forceinline__ static int round_trips(int rows, int spans) {
    return ceil_div(rows, kRowsAtOnce) * ceil_div(spans, kAtOnce);
  }

  // A warp's `rows` are those of the lanes whose bits are set.
  __device__ __forceinline__ static void fold(const Decode& p, uint32_t rows, int head_row,
                                              int slot, int spans) {
    CUTE_NO_UNROLL
    while (rows) {
      int source = -1;
      CUTE_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i, rows &= rows - 1) {
        if (i == threadIdx.x % 32 / lanes) source = __ffs(rows) - 1;
      }
      auto of_row = [&](int value) { return __shfl_sync(~0u, value, max(source, 0)); };
      const int own_row = of_row(head_row), own_slot = of_row(slot), own_spans = of_row(spans);
      if (source >= 0) fold_row(p, own_row, own_slot, own_spans);
    }
  }

 private:
  __device__ __forceinline__ static void fold_row(const Decode& p, int head_row, int slot,
                                                  int spans) {
    const int lane = threadIdx.x % lanes;
    const auto* totals = reinterpret_cast<const float2*>(p.totals) + int64_t(slot) * p.spans;
    const auto* sums =
        reinterpret_cast<const float2*>(p.sums) + int64_t(slot) * p.spans * (dim / 2);
    Total total;
    float2 folded[kPairs] = {};
    CUTE_NO_UNROLL
    for (int first = 0; first < spans; first += kAtOnce) {
      float2 of_total[kAtOnce], of_sums[kAtOnce][kPairs];
      CUTE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int span = first + i;
        of_total[i] = span < spans ? __ldcg(totals + span) : float2{kNothing, 0.f};
        CUTE_UNROLL
        for (int j = 0; j < kPairs; ++j)
          of_sums[i][j] =
              span < spans ? __ldcg(sums + span * (dim / 2) + lanes * j + lane) : float2{};
      }
      CUTE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Weights weights = total.fold({of_total[i].x, of_total[i].y});
        CUTE_UNROLL
        for (int j = 0; j < kPairs; ++j) {
          folded[j] = {weights(folded[j].x, of_sums[i][j].x),
                       weights(folded[j].y, of_sums[i][j].y)};
        }
      }
    }
    if (p.lse && lane == 0) p.lse[head_row] = total.log_sum();
    const float inverse = total.inverse();
    CUTE_UNROLL
    for (int j = 0; j < kPairs; ++j) {
      pairs_of_result<dim>(p, head_row)[lanes * j + lane] =
          to_bf16x2(folded[j].x * inverse, folded[j].y * inverse);
    }
  }
};

// Where a thread's two rows go, span by span.
template <int dim>
class Results {
 public:
  __device__ __forceinline__ Results(const Decode& p, const Work& work, int parts, int part)
      : rows{work.row(threadIdx.x % 32 / 4, parts, part),
             work.row(threadIdx.x % 32 / 4 + 8, parts, part)},
        p_(p),
        span_(work.band.first / kSpan),
        is_whole_(work.band.end > (span_ + 1) * kSpan) {}

  template <class Softmax>
  __device__ __forceinline__ void add_totals(Softmax& softmax) {
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) totals_[half] = softmax.close(half);
  }

  __device__ __forceinline__ void set_aside(const Accumulator<dim>& sums) {
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) waits_[half] |= store(sums, half);
    ++span_;
  }

  // Counts the piece among its rows' spans, and folds the rows that are then complete.
  __device__ __forceinline__ void finish() const {
    // The first two of a quad's lanes speak for its two rows.
    const int lane = threadIdx.x % 4;
    const bool waits = lane == 0 ? waits_[0] : lane == 1 && waits_[1];
    const int head_row = lane ? rows[1].head_row : rows[0].head_row;
    const int slot = lane ? rows[1].slot : rows[0].slot;
    const int spans = lane ? rows[1].spans(p_) : rows[0].spans(p_);
    __syncwarp();
    const uint32_t complete =
        __ballot_sync(~0u, waits && (is_whole_ || is_last(p_.arrivals + slot, spans)));
    __syncwarp();
    if (!complete) return;
    // Drafts and shared prompts give a warp many rows, and a long sequence gives it many spans.
    using InTurn = Folding<dim, 32>;
    using Together = Folding<dim, std::max(4, dim / 32)>;
    const int count = __popc(complete), most = __reduce_max_sync(~0u, waits ? spans : 0);
    if (Together::round_trips(count, most) < InTurn::round_trips(count, most)) {
      Together::fold(p_, complete, head_row, slot, spans);
    } else {
      InTurn::fold(p_, complete, head_row, slot, spans);
    }
  }

  const Row rows[2];

 private:
  // The last arrival takes the count back to zero.
  __device__ __forceinline__ static bool is_last(int* arrivals, int spans) {
    int earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(arrivals), "r"(spans - 1)
                 : "memory");
    return earlier == spans - 1;
  }

  // Returns whether the row went to scratch.
  __device__ __forceinline__ bool store(const Accumulator<dim>& sums, int half) const {
    const Row& row = rows[half];
    const int own_span = span_ - row.first_span(p_), pair = threadIdx.x % 4;
    if (!row.is_real || own_span < 0 || own_span >= row.spans(p_)) return false;
    if (row.spans(p_) == 1) {
      if (p_.lse && pair == 0) p_.lse[row.head_row] = totals_[half].log_sum();
      const float inverse = totals_[half].inverse();
      CUTE_UNROLL
      for (int i = 2 * half; i < dim / 2; i += 4) {
        pairs_of_result<dim>(p_, row.head_row)[i / 4 * 4 + pair] =
            to_bf16x2(sums[i] * inverse, sums[i + 1] * inverse);
      }
      return false;
    }
    const int64_t at = int64_t(row.slot) * p_.spans + own_span;
    CUTE_UNROLL
    for (int i = 2 * half; i < dim / 2; i += 4) {
      reinterpret_cast<float2*>(p_.sums + at * dim)[i / 4 * 4 + pair] = {sums[i], sums[i + 1]};
    }
    if (pair == 0) reinterpret_cast<Total*>(p_.totals)[at] = totals_[half];
    return true;
  }

  const Decode& p_;
  int span_;
  const bool is_whole_;
  Total totals_[2];
  bool waits_[2] = {};
};

template <class C>
__device__ __forceinline__ void consume(const Decode& p, Ring<C>& ring, const Counts& counts) {
  Consumer<C> consumer(ring);
  for_each_dealt(counts.pieces + counts.short_pieces, p.kv_heads, [&](int index, int head) {
    const Work work(p, counts, index, head);
    Results<C::kValues> results(p, work, C::kParts, C::own_part());
    SpanSoftmax<C::kKeys> softmax({results.rows[0].position, results.rows[1].position}, p.window,
                                  p.scale);
    Accumulator<C::kValues> sums;
    consumer.attend(work.band, softmax, sums, results);
    results.add_totals(softmax);
    results.set_aside(sums);
    results.finish();
  });
  consumer.finish();
}

template <class C>
__device__ __forceinline__ void produce(const Decode& p, Ring<C>& ring, const Counts& counts) {
  Producer<C> producer(p.keys, nullptr, ring);
  bool is_first = true;
  for_each_dealt(counts.pieces + counts.short_pieces, p.kv_heads, [&](int index, int head) {
    const Work work(p, counts, index, head);
    const Row row = work.row(threadIdx.x % 16);
    if (is_first) {
      producer.prefetch_tile(work.band, work.band.first_tile<C>(), head);
      await_previous_kernel();
      is_first = false;
    }
    producer.load(work.band, head, [&](auto& full) {
      producer.template gather<kRows>(ring.queries[0], full, static_cast<uint8_t*>(p.q.data),
                                      2 * C::kDim, row.head_row);
    });
  });
  await_previous_kernel();
  for (int token = counts.tokens + blockIdx.x; token < p.out.rows; token += gridDim.x) {
    for (int column = threadIdx.x % 128 * 8; column < p.out.columns; column += 128 * 8) {
      *vector_at(p.out, token, column) = {};
    }
  }
  producer.finish();
}

// The consumers store nothing before the producers have loaded, so only those have to wait.
template <class C>
__global__ void __launch_bounds__(C::kThreads, kBlocksPerMultiprocessor<C::kDim>)
    fp8lora_decode_attention(const __grid_constant__ Decode p) {
  start_next_kernel();
  const int4 fields = read_plan(p.counts);
  const Counts counts{fields.x, fields.y, fields.z, fields.w};
  // A block with nothing to do makes room for the kernels after this one, which start early too.
  // The first must stay, or they would not wait for the kernel before it.
  const int works = (counts.pieces + counts.short_pieces) * p.kv_heads;
  if (int(blockIdx.x) >= max(1, max(works, p.out.rows - counts.tokens))) return;
  auto& ring = shared_storage<Ring<C>>();
  ring.start();
  constexpr int kWarpgroups = kBlocksPerMultiprocessor<C::kDim> * (1 + C::kConsumers);
  constexpr bool kLacksRegisters = kWarpgroups > 2;
  constexpr int kOfProducer = kWarpgroups == 3 ? 56 : 48;
  if (cutlass::canonical_warp_idx_sync() >= 4 * C::kConsumers) {
    if constexpr (kLacksRegisters) cutlass::arch::warpgroup_reg_dealloc<kOfProducer>();
    produce<C>(p, ring, counts);
  } else {
    if constexpr (kLacksRegisters)
      cutlass::arch::warpgroup_reg_alloc<kWarpgroups == 3 ? 224 : 256 - kOfProducer>();
    consume<C>(p, ring, counts);
  }
}

}  // namespace
}  // namespace fp8lora::attention::forward

void fp8lora::attention::decode(const Decode& p, cudaStream_t stream) {
  using namespace forward;
  with_keys(p, [&](auto dim, auto fp8) {
    using C = DecodeConfig<dim, fp8>;
    reserve_shared_memory(fp8lora_decode_attention<C>, sizeof(Ring<C>));
    const int resident = kBlocksPerMultiprocessor<dim> * multiprocessors();
    const dim3 blocks(std::min<int64_t>(int64_t(p.most_pieces) * p.kv_heads, resident));
    launch_early("launching attention's decode", fp8lora_decode_attention<C>,
                 {blocks, C::kThreads, sizeof(Ring<C>), dim3(1), true}, stream, p);
  });
}
