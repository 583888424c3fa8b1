// The consumers' loops over the depth, with features as wgmma's rows and tokens as its columns.
#pragma once

#include "ring.cuh"

namespace fp8lora::gemm {

// FP8, row scaling. One pair of wgmmas is in flight while the next pair's fragments are loaded.
template <class C, int tokens>
__device__ __forceinline__ void multiply_fp8(Accumulator<tokens>& sums, Ring<C>& ring,
                                             const WeightFragments<C>& fragments, int stages) {
  Fragment a[2][2];
  int previous = 0;
  CUTE_NO_UNROLL
  for (int done = 0; done < stages; ++done) {
    const int stage = ring.acquire();
    CUTE_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) fragments.load(ring.weight(stage), 2 * pair + i, a[pair][i]);
      pin(a[pair]);
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int i = 0; i < 2; ++i) {
        wgmma<typename C::Element, tokens>(sums, a[pair][i], ring.x(stage, 2 * pair + i));
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (pair == 0 && done > 0) ring.release(previous);
    }
    previous = stage;
  }
  cute::warpgroup_wait<0>();
  ring.release(previous);
}

// The same for a narrow tile, whose wgmmas are too short to hide the loading of fragments.
template <class C, int tokens>
__device__ __forceinline__ void multiply_fp8_in_place(Accumulator<tokens>& sums, Ring<C>& ring,
                                                      int stages) {
  int previous = 0;
  CUTE_NO_UNROLL
  for (int done = 0; done < stages; ++done) {
    const int stage = ring.acquire();
    cute::warpgroup_arrive();
    CUTE_UNROLL
    for (int step = 0; step < C::kSteps; ++step) {
      const Descriptor weight = descriptor(ring.weight(stage)) + 2 * step;
      wgmma<typename C::Element, tokens>(sums, weight, ring.x(stage, step));
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (done > 0) ring.release(previous);
    previous = stage;
  }
  cute::warpgroup_wait<0>();
  ring.release(previous);
}

// FP8, block scaling. While one warpgroup scales a product into its sums, the other multiplies.
template <class C, int tokens>
__device__ __forceinline__ void multiply_fp8_blocks(Accumulator<tokens>& sums, Ring<C>& ring,
                                                    const WeightFragments<C>& fragments,
                                                    int stages) {
  constexpr int kSlice = tokens > 128 ? tokens / 2 : tokens;  // whose product fits in registers
  CUTE_NO_UNROLL
  for (int done = 0; done < stages; ++done) {
    const int stage = ring.acquire();
    const float* scales = ring.scales(stage);
    const float block_scale = scales[0];
    Fragment a[C::kSteps];
    CUTE_UNROLL
    for (int step = 0; step < C::kSteps; ++step) fragments.load(ring.weight(stage), step, a[step]);
    pin(a);
    CUTE_UNROLL
    for (int first = 0; first < tokens; first += kSlice) {
      Accumulator<kSlice> product;
      cute::warpgroup_arrive();
      CUTE_UNROLL
      for (int step = 0; step < C::kSteps; ++step) {
        const Descriptor x = ring.x(stage, step) + first * (kRowBytes / 16);
        wgmma<typename C::Element, kSlice>(product, a[step], x, step > 0);
      }
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      pin(product);
      if (C::kBackward && first + kSlice == tokens) ring.release(stage);
      CUTE_UNROLL
      for (int i = 0; i < kSlice / 2; ++i) {
        const int token = first + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
        sums[first / 2 + i] += product[i] * (C::kBackward ? block_scale : scales[token]);
        cute::warpgroup_fence_operand(sums[first / 2 + i]);
      }
    }
    if (!C::kBackward) ring.release(stage);  // its scales were in use until now
  }
}

// bf16. Three things overlap: fetching a later step's bytes, converting the next step's, and the
// wgmmas in flight.
template <class C, int tokens>
__device__ __forceinline__ void multiply_bf16(Accumulator<tokens>& sums, Ring<C>& ring,
                                              const WeightFragments<C>& fragments, int stages) {
  constexpr int kPairs = C::kSteps / 2;
  int previous = 0, stage = ring.acquire(), next = stage;
  typename WeightFragments<C>::Raw raw[2];
  raw[0] = fragments.fetch(ring.smem, stage, 0);
  Fragment a[4];
  CUTE_NO_UNROLL
  for (int done = 0; done < stages; ++done, previous = stage, stage = next) {
    CUTE_UNROLL
    for (int step = 0; step < C::kSteps; ++step) {
      const int pair = step / 2;
      fragments.convert(raw[pair % 2], step % 2, a[step % 4]);
      pin(a[step % 4]);
      cute::warpgroup_arrive();
      wgmma<typename C::Element, tokens>(sums, a[step % 4], ring.x(stage, step));
      cute::warpgroup_commit_batch();
      if (step % 2 == 0) {  // after the last stage, this fetches bytes that are never used
        if (pair + 1 == kPairs && done + 1 < stages) next = ring.acquire();
        raw[(pair + 1) % 2] = fragments.fetch(ring.smem, next, (pair + 1) % kPairs);
      }
      cute::warpgroup_wait<2>();
      if (step == 1 && done > 0) ring.release(previous);
    }
  }
  cute::warpgroup_wait<0>();
  ring.release(previous);
}

template <class C, int tokens>
__device__ __forceinline__ void multiply(Accumulator<tokens>& sums, Ring<C>& ring, int stages) {
  const WeightFragments<C> fragments;
  pin(sums);
  if constexpr (C::kMode == Mode::kFp8Row && C::kNarrow) {
    multiply_fp8_in_place<C, tokens>(sums, ring, stages);
  } else if constexpr (C::kMode == Mode::kFp8Row) {
    multiply_fp8<C, tokens>(sums, ring, fragments, stages);
  } else if constexpr (C::kMode == Mode::kFp8Block) {
    multiply_fp8_blocks<C, tokens>(sums, ring, fragments, stages);
  } else {
    multiply_bf16<C, tokens>(sums, ring, fragments, stages);
  }
  pin(sums);
}

// sums += up @ low^T, in bf16 steps on the same accumulators, so that the output is written once.
template <class C, int tokens>
__device__ __forceinline__ void add_adapter(Accumulator<tokens>& sums, Ring<C>& ring, int stages,
                                            int rank) {
  const PlainFragments<C> fragments;
  ring.for_adapter(sums, stages, rank, [&](int stage, int step) {
    Fragment a[2];
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) fragments.load(ring.weight(stage), step + i, a[i]);
    pin(a);
    cute::warpgroup_arrive();
    CUTE_UNROLL
    for (int i = 0; i < 2; ++i) {
      wgmma<cute::bfloat16_t, tokens>(sums, a[i], ring.x(stage, 0) + 2 * (step + i));
    }
  });
}

}  // namespace fp8lora::gemm
