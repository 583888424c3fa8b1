// The adapters' products for a stack of experts. The wide matrix's rows are gathered as they are
// loaded: a token's row then comes from L2 for all but one of its experts, and is never copied.
//
// A block takes 128 rows of one expert's result, and the whole depth. TMA cannot gather, so every
// thread copies four vectors of each wide tile. The last thread loads the narrow one by TMA.
//
//   full[s]          guards stages[s].narrow until TMA's bytes are in
//   __syncthreads()  once a step: this stage's wide tile is in, and the stage before it is free
#include "../hopper/tensor_map.h"
#include "../launch.cuh"
#include "product_stage.cuh"

namespace fp8lora::adapter {
namespace {

template <class C>
struct SharedStorage {
  typename C::Stage stages[C::kStages];
  cutlass::arch::ClusterTransactionBarrier full[C::kStages];
};

struct Product : GroupedProduct {
  CUtensorMap narrow_map;
};

template <class C>
struct Products {
  Product each[C::kOverTokens ? 2 : 1];
};

struct Turn {
  int product, feature;
};

// Sums over tokens come in pairs. A gathered x is bound by L2 and a sorted one by device memory, so
// blockIdx.y deals the two products' tiles of features out evenly. Blocks that run together share
// their part of x, which stays in L2.
template <class C>
__device__ __forceinline__ Turn own_turn(const Products<C>& products) {
  if constexpr (!C::kOverTokens) return {0, 0};
  const uint32_t tiles = ceil_div(products.each[0].x.columns, kRows);
  const int before = blockIdx.y * tiles / gridDim.y, after = (blockIdx.y + 1) * tiles / gridDim.y;
  return after > before ? Turn{0, before * kRows} : Turn{1, int(blockIdx.y - before) * kRows};
}

struct Share {
  int expert, first, end;  // and the sorted rows of it that this block reads
};

__device__ __forceinline__ Share whole_expert(const Groups& groups, int expert) {
  return {expert, expert ? groups.ends[expert - 1] : 0, groups.ends[expert]};
}

// Expert e's tiles go to the blocks from first / kRows + e on. That leaves each expert enough of
// them, and needs no running count of tiles.
__device__ __forceinline__ Share tile_of_expert(const Groups& groups) {
  int expert = 0;
  for (int e = threadIdx.x; e - int(threadIdx.x) < groups.count; e += kThreads) {
    expert += __syncthreads_count(e < groups.count - 1 && groups.ends[e] / kRows + e < blockIdx.x);
  }
  Share share = whole_expert(groups, expert);
  share.first += (blockIdx.x - (share.first / kRows + expert)) * kRows;
  return share;
}

// This thread's vectors of each step's wide tile, with zeros for what is past an edge. A step is so
// short that its instructions count, so this has no branches.
template <class C>
class WideLoader {
 public:
  __device__ WideLoader(const Product& p, const Share& share, int feature)
      : tokens_(p.tokens), pitch_(p.x.pitch), end_(share.end) {
    const int row = threadIdx.x / kLanes, chunk = threadIdx.x % kLanes;
    row_ = share.first + row;
    from_ = reinterpret_cast<const uint8_t*>(vector_at(p.x, 0, feature + 8 * chunk));
    columns_left_ = p.x.columns - feature - 8 * chunk;
    to_ = keep_in_register(chunk / 8 * 64 * kRowBytes + swizzled<kRowBytes>(row, chunk % 8));
    look_up_rows();
  }

  __device__ __forceinline__ void load_next(typename C::Stage& stage) {
    CUTE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
          *reinterpret_cast<const uint4*>(from_ + uint64_t(sources_[i]) * pitch_),
          *reinterpret_cast<uint4*>(stage.wide[0][0] + to_ + i * kRowsApart * kRowBytes),
          row_ + i * kRowsApart < end_ && columns_left_ > 0);
    }
    if constexpr (C::kOverTokens) {
      row_ += Depth::kStep;
      look_up_rows();
    } else {
      from_ += kRowBytes;
      columns_left_ -= Depth::kStep;
    }
  }

 private:
  static constexpr int kLanes = C::kOverTokens ? 16 : 8;  // along a row
  static constexpr int kVectors = 4, kRowsApart = kThreads / kLanes;

  __device__ __forceinline__ void look_up_rows() {
    CUTE_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const int row = max(0, min(row_ + i * kRowsApart, end_ - 1));
      sources_[i] = tokens_ ? uint32_t(tokens_[row]) : row;
    }
  }

  const uint8_t* from_;
  const int64_t* tokens_;
  uint32_t pitch_, sources_[kVectors];
  int end_, row_, columns_left_, to_;
};

template <class C>
__device__ __forceinline__ void store(const Accumulator<C::kRanks>& sums, const Matrix& out,
                                      int first_row, int end_row, int first_rank) {
  CUTE_UNROLL
  for (int i = 0; i < C::kRanks / 2; i += 2) {
    const int row = first_row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
    const int rank = first_rank + i / 4 * 8;
    if (row >= end_row || rank >= out.columns) continue;
    reinterpret_cast<uint32_t*>(vector_at(out, row, rank))[threadIdx.x % 4] =
        to_bf16x2(sums[i], sums[i + 1]);
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerMultiprocessor)
    fp8lora_grouped_adapter_product(const __grid_constant__ Products<C> products, Groups groups) {
  const Turn turn = own_turn(products);
  const Product& p = products.each[turn.product];
  auto& smem = shared_storage<SharedStorage<C>>();
  const bool is_loader = keep_in_register(threadIdx.x) == kThreads - 1;
  if (is_loader) {
    cute::prefetch_tma_descriptor(&p.narrow_map);
    for (auto& full : smem.full) full.init(1);
    cutlass::arch::fence_barrier_init();
  }
  await_inputs();
  const Share share = C::kOverTokens ? whole_expert(groups, blockIdx.x) : tile_of_expert(groups);
  if (!C::kOverTokens && share.first >= share.end) return;
  const int rank = blockIdx.z * C::kRanks;
  const int steps = ceil_div(C::kOverTokens ? share.end - share.first : p.x.columns, Depth::kStep);
  const int first_term = C::kOverTokens ? share.first : share.expert * p.x.columns;

  WideLoader<C> wide(p, share, turn.feature);
  Cursor<C> filling;
  auto load = [&](int step) {
    const int stage = filling.stage;
    filling.advance();
    if (step < steps && is_loader) {
      smem.full[stage].arrive_and_expect_tx(sizeof(smem.stages[0].narrow));
      load_narrow<C>(smem.stages[stage], smem.full[stage], p.narrow_map, rank,
                     first_term + step * Depth::kStep);
    }
    if (step < steps) wide.load_next(smem.stages[stage]);
    cute::cp_async_fence();
  };
  CUTE_NO_UNROLL
  for (int step = 0; step < C::kStages - 1; ++step) load(step);
  // With few rows the factor is all that there is to read, and the ring holds too little of it.
  if (!C::kOverTokens && share.end - share.first < 64) {
    for (int term = 2 * threadIdx.x; term < p.x.columns; term += 2 * kThreads) {
      prefetch(vector_at(p.narrow, first_term + term, rank));
    }
  }

  const bool has_rows =
      C::kOverTokens || share.first + 64 * cutlass::canonical_warp_group_idx() < share.end;
  Accumulator<C::kRanks> sums = {};
  Cursor<C> at;
  CUTE_NO_UNROLL
  for (int step = 0; step < steps; ++step, at.advance()) {
    cute::cp_async_wait<C::kStages - 2>();
    __syncthreads();
    load(step + C::kStages - 1);
    smem.full[at.stage].wait(at.phase);
    if (has_rows) multiply_stage<C>(sums, smem.stages[at.stage], Activation{});
  }
  if constexpr (C::kOverTokens) {
    const int first = share.expert * p.x.columns;
    store<C>(sums, p.out, first + turn.feature, first + p.x.columns, rank);
  } else {
    store<C>(sums, p.out, share.first, share.end, rank);
  }
}

template <class C, class... Each>
void launch_config(const Groups& groups, cudaStream_t stream, const Each&... each) {
  reserve_shared_memory(fp8lora_grouped_adapter_product<C>, sizeof(SharedStorage<C>));
  const Products<C> products{{{each, tensor_map(each.narrow, 2, Depth::kStep, kBoxRowBytes)}...}};
  const Matrix& out = products.each[0].out;
  dim3 blocks = C::kOverTokens ? dim3(groups.count, (ceil_div(each.x.columns, kRows) + ...))
                               : dim3(out.rows / kRows + groups.count);
  blocks.z = ceil_div(out.columns, C::kRanks);
  launch_early("launching the experts' adapters' product", fp8lora_grouped_adapter_product<C>,
               {blocks, kThreads, sizeof(SharedStorage<C>)}, stream, products, groups);
}

template <Over over, int blocks_per_multiprocessor, class... Inputs>
void launch(int ranks, const Inputs&... inputs) {
  if (ranks <= 32) return launch_config<Config<over, 32, blocks_per_multiprocessor>>(inputs...);
  launch_config<Config<over, 64, blocks_per_multiprocessor>>(inputs...);
}

}  // namespace

// A third block on a multiprocessor hides the others' first loads and last stores. A sampler has
// too few blocks for that, and is better off with their deeper ring.
void grouped_to_ranks(const GroupedProduct& product, const Groups& groups, cudaStream_t stream) {
  const int ranks = product.out.columns;
  const bool has_few_rows = product.out.rows <= kRows * groups.count;
  if (has_few_rows) return launch<Over::kFeatures, 2>(ranks, groups, stream, product);
  launch<Over::kFeatures, 3>(ranks, groups, stream, product);
}

void grouped_over_tokens(const GroupedProduct& first, const GroupedProduct& second,
                         const Groups& groups, cudaStream_t stream) {
  launch<Over::kTokens, 3>(first.out.columns, groups, stream, first, second);
}

}  // namespace fp8lora::adapter
