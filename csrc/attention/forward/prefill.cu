// Attention for sequences with many queries: the trainer's forward, and the sampler's prefill.
// A block takes 128 queries of one head, or 64 of a head of 512, through all their spans, and folds
// those as it goes.
#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "../../hopper/tensor_map.h"
#include "consumer.cuh"
#include "producer.cuh"

namespace fp8lora::attention::forward {
namespace {

template <int dim, bool fp8>
using PrefillConfig = Config<dim, false, dim == 64 ? 6 : 4, fp8>;

constexpr int kWarps = kTileRows / 16;

// The registers are full, so a warp's folded sums wait here, or if they are too wide, in L2.
template <class C>
struct SharedStorage {
  static constexpr bool kHoldsFolded = C::kDim <= 128;

  // On their way out, the results take the folded sums' place.
  uint8_t of_warp[kWarps][kHoldsFolded ? 16 * C::kDim * sizeof(float) : kStagedBytes];
  Ring<C> ring;
};

struct TensorMaps {
  CUtensorMap queries, keys_and_values[2];
};

// The spans that a thread has finished.
template <int dim, bool is_in_l2>
class Folded {
 public:
  __device__ explicit Folded(void* of_warp) : of_warp_(static_cast<float4*>(of_warp)) {}

  template <class Softmax>
  __device__ __forceinline__ void add_totals(Softmax& softmax) {
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) weights_[half] = totals[half].fold(softmax.close(half));
  }

  // Puts the earlier spans under `sums`, which are those of the span that `add_totals` closed.
  __device__ __forceinline__ void join(Accumulator<dim>& sums) const {
    const float4* from = own();
    CUTE_UNROLL
    for (int i = 0; i < dim / 2; i += 4) {
      const float4 stored = is_empty_ ? float4{} : from[8 * i];
      const float earlier[] = {stored.x, stored.y, stored.z, stored.w};
      CUTE_UNROLL
      for (int j = 0; j < 4; ++j) sums[i + j] = weights_[half_of(j)](earlier[j], sums[i + j]);
    }
  }

  __device__ __forceinline__ void set_aside(Accumulator<dim>& sums) {
    float4* to = own();
    const bool keeps_level = weights_[0].earlier == 1.f && weights_[1].earlier == 1.f;
    if (is_in_l2 && __all_sync(~0u, keeps_level && !is_empty_)) {  // L2 can add by itself
      CUTE_UNROLL
      for (int i = 0; i < dim / 2; i += 4) {
        auto term = [&](int j) { return __fmul_rn(sums[i + j], weights_[half_of(j)].later); };
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to + 8 * i),
                     "f"(term(0)), "f"(term(1)), "f"(term(2)), "f"(term(3))
                     : "memory");
      }
      return;
    }
    join(sums);
    CUTE_UNROLL
    for (int i = 0; i < dim / 2; i += 4)
      to[8 * i] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    is_empty_ = false;
  }

  Total totals[2];

 private:
  __device__ __forceinline__ float4* own() const { return of_warp_ + thread_index_anew() % 32; }

  float4* const of_warp_;
  Weights weights_[2];
  bool is_empty_ = true;
};

// A sequence's last query and its last key are the same token.
__device__ __forceinline__ int position_of(const Tile& tile, int row) {
  return row - tile.end + tile.other_end - tile.other_first;
}

template <class C>
__device__ __forceinline__ int upper_row(const Tile& tile) {
  const uint32_t thread = thread_index_anew();
  return tile.first + thread / 32 % (4 * C::kQueryBlocks) * 16 + thread % 32 / 4;
}

template <class C>
__device__ __forceinline__ Band band_of(const Tile& tile, int window) {
  return {tile.other_first, max(0, position_of(tile, tile.first) + 1 - window),
          position_of(tile, min(tile.first + C::kQueryBlocks * kRows, tile.end))};
}

// Calls body(tile, head), where `tile.first` is the first of the queries that a block takes at
// once.
template <class C, class Body>
__device__ __forceinline__ void for_each_tile(const Prefill& p, int tiles, Body&& body) {
  for_each_dealt(tiles * C::kParts, p.heads, [&](uint32_t index, int head) {
    Tile tile = p.tiles.data[index / C::kParts];
    tile.first += index % C::kParts * kRows;
    if (C::kParts == 1 || tile.first < tile.end) body(tile, head);
  });
}

template <class C>
__device__ __forceinline__ void produce(const Prefill& p, const TensorMaps& maps, Ring<C>& ring,
                                        int tiles) {
  constexpr int kBlocks = C::kQueryBlocks;
  Producer<C> producer(p.keys, p.keys.is_cache ? nullptr : maps.keys_and_values, ring);
  for_each_tile<C>(p, tiles, [&](const Tile& tile, int head) {
    if (producer.is_leader()) {
      CUTE_UNROLL
      for (int i = 0; i < kBlocks * C::kDim / kBoxColumns; ++i) {
        cute::SM90_TMA_LOAD_2D::PREFETCH::copy(&maps.queries,
                                               head * C::kDim + i / kBlocks * kBoxColumns,
                                               tile.first + i % kBlocks * kRows);
      }
    }
    __syncwarp();
    producer.load(band_of<C>(tile, p.window), uint32_t(head) / p.group, [&](auto& full) {
      producer.template copy<kRows, kBlocks>(ring.queries[0], full, maps.queries, tile.first, head);
    });
  });
  producer.finish();
}

template <class C>
__device__ __forceinline__ void consume(const Prefill& p, SharedStorage<C>& smem, int tiles) {
  const int warp = cutlass::canonical_warp_idx_sync();
  const int block = warp / 4 % C::kQueryBlocks, part = warp / 4 % C::kParts;
  void* aside = smem.of_warp[warp];
  if constexpr (!SharedStorage<C>::kHoldsFolded) {
    aside = p.folded + (blockIdx.x * kWarps + warp) * 16 * C::kValues;
  }
  Consumer<C> consumer(smem.ring);
  for_each_tile<C>(p, tiles, [&](const Tile& tile, int head) {
    const int row = upper_row<C>(tile);
    SpanSoftmax<C::kKeys> softmax({position_of(tile, row), position_of(tile, row + 8)}, p.window,
                                  p.scale);
    Folded<C::kValues, !SharedStorage<C>::kHoldsFolded> folded(aside);
    Accumulator<C::kValues> sums;
    consumer.attend(band_of<C>(tile, p.window), softmax, sums, folded);
    folded.add_totals(softmax);
    folded.join(sums);
    __syncwarp();
    store_rows<C::kValues>(sums, {folded.totals[0].inverse(), folded.totals[1].inverse()},
                           smem.of_warp[warp], p.out, tile.first + block * kRows, tile.end,
                           head * C::kParts + part);
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int own = upper_row<C>(tile) + 8 * half;
      if (p.lse && part == 0 && threadIdx.x % 4 == 0 && own < tile.end) {
        p.lse[int64_t(head) * p.q.rows + own] = folded.totals[half].log_sum();
      }
    }
  });
  consumer.finish();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    fp8lora_prefill_attention(const __grid_constant__ Prefill p,
                              const __grid_constant__ TensorMaps maps) {
  auto& smem = shared_storage<SharedStorage<C>>();
  smem.ring.start();
  await_inputs();
  const int tiles = p.tile_count ? *p.tile_count : p.tiles.count;
  constexpr int kOfProducer = C::kFp8 && C::kDim <= 128 ? 72 : 56;  // registers
  if (cutlass::canonical_warp_idx_sync() >= kWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kOfProducer>();
    produce<C>(p, maps, smem.ring, tiles);
  } else {
    cutlass::arch::warpgroup_reg_alloc<(504 - kOfProducer) / 2>();
    consume<C>(p, smem, tiles);
  }
}

}  // namespace
}  // namespace fp8lora::attention::forward

void fp8lora::attention::prefill(const Prefill& p, cudaStream_t stream) {
  using namespace forward;
  with_keys(p, [&](auto dim, auto fp8) {
    using C = PrefillConfig<dim, fp8>;
    constexpr int kSharedBytes = sizeof(SharedStorage<C>);
    reserve_shared_memory(fp8lora_prefill_attention<C>, kSharedBytes);
    TensorMaps maps{tensor_map(p.q, 2, kRows, kRowBytes), {}};
    if (!p.keys.is_cache) {
      maps.keys_and_values[0] = tensor_map(p.keys.k, 2, C::kKeys, kRowBytes);
      maps.keys_and_values[1] = tensor_map(p.keys.v, 2, C::kKeys, kRowBytes);
    }
    const int works = p.tiles.count * C::kParts * p.heads;
    const Grid grid{dim3(std::min(works, multiprocessors())), C::kThreads, kSharedBytes};
    launch_early("launching attention's prefill", fp8lora_prefill_attention<C>, grid, stream, p,
                 maps);
  });
}
