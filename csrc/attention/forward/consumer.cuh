// The forward's mainloop. A tile's softmax runs while the tensor cores multiply the weights of the
// tile before it. Two warpgroups also take turns to start their products, so that one's softmax
// lies under the other's.
#pragma once

#include "ring.cuh"
#include "softmax.cuh"

namespace fp8lora::attention::forward {

template <class C>
class Consumer {
 public:
  using Softmax = SpanSoftmax<C::kKeys>;

  __device__ Consumer(Ring<C>& ring) : ring_(ring) {
    if (warpgroup_ == 1) end_turn();
  }

  __device__ __forceinline__ void finish() const {
    if (warpgroup_ == 0) await_turn();
  }

  // Hands every span but the last to `fold`, and leaves the last in `softmax` and `sums`.
  template <class Fold>
  __device__ __forceinline__ void attend(const Band& band, Softmax& softmax,
                                         Accumulator<C::kValues>& sums, Fold& fold) {
    Accumulator<C::kKeys> scores;
    Fragment weights[C::kKeys / 16];
    int position = band.first_tile<C>();
    auto await_scores = [&] {
      pin(scores);
      release_stage();
      if (!kHoldsQueries && position + C::kKeys >= band.end) release(ring_.queries_empty);
    };

    ring_.queries_full.wait(queries_phase_);
    queries_phase_ ^= 1;
    Fragment held[C::kDim / 16];
    if constexpr (kHoldsQueries) {
      load_rows(ring_.queries[C::own_block()], held);
      release(ring_.queries_empty);
    }
    auto start = [&](const uint8_t* queries, const uint8_t* keys) {
      if constexpr (kHoldsQueries) {
        start_scores<C::kDim, C::kKeys>(scores, held, keys);
      } else {
        start_scores<C::kDim, C::kKeys>(scores, queries, keys);
      }
    };
    start(ring_.queries[C::own_block()], acquire_stage());
    cute::warpgroup_wait<0>();
    await_scores();
    softmax.add(scores, position);
    round_to_operand(scores, weights);
    CUTE_UNROLL
    for (float& sum : sums) sum = 0.f;
    pin(sums);
    bool opens_span = true;  // whether the tile of `weights` does

    CUTE_NO_UNROLL
    while ((position += C::kKeys) < band.end) {
      const uint8_t *queries = ring_.queries[C::own_block()], *keys = acquire_stage();
      await_turn();
      start(queries, keys);
      start_adding<C::kValues>(sums, weights, acquire_values(), !opens_span);
      end_turn();
      opens_span = position % kSpan == 0;
      if (opens_span) fold.add_totals(softmax);
      cute::warpgroup_wait<1>();
      await_scores();
      softmax.add(scores, position);
      pin(scores);
      // This has long been full. But it is a loop, and ptxas would otherwise move the wait below
      // ahead of the softmax.
      ring_.full[oldest_.stage].wait(oldest_.phase);
      cute::warpgroup_wait<0>();
      pin(sums);
      release_stage();
      round_to_operand(scores, weights);
      if (opens_span) {
        fold.set_aside(sums);
      } else {
        softmax.decay(sums);
      }
      pin(sums);
    }

    start_adding<C::kValues>(sums, weights, acquire_values(), !opens_span);
    cute::warpgroup_wait<0>();
    pin(sums);
    release_stage();
  }

 private:
  // In registers, which spares every tile a read of them.
  static constexpr bool kHoldsQueries = !C::kDecodes && !C::kFp8 && C::kDim <= 128;

  __device__ __forceinline__ const uint8_t* acquire_stage() {
    ring_.full[next_.stage].wait(next_.phase);
    const uint8_t* tile = ring_.stages[next_.stage];
    next_.advance();
    return tile;
  }

  __device__ __forceinline__ const uint8_t* acquire_values() {
    return acquire_stage() + C::own_part() * C::kKeys * C::kValues * 2;
  }

  __device__ __forceinline__ static void release(cutlass::arch::ClusterBarrier& empty) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty.arrive();
  }
  __device__ __forceinline__ void release_stage() {
    release(ring_.empty[oldest_.stage]);
    oldest_.advance();
  }

  // Named barrier 1 + w is warpgroup w's turn.
  __device__ __forceinline__ void await_turn() const {
    if (C::kConsumers == 2) asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup_) : "memory");
  }
  __device__ __forceinline__ void end_turn() const {
    if (C::kConsumers == 2) asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup_) : "memory");
  }

  Ring<C>& ring_;
  const int warpgroup_ = C::kConsumers == 1 ? 0 : warpgroup_anew();
  Cursor<C> next_, oldest_;
  uint32_t queries_phase_ = 0;
};

}  // namespace fp8lora::attention::forward
