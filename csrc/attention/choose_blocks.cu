// An indexer's choice of blocks: one kernel scores them, and another picks each query's best.
//
// Every score is added up by the same instructions, so none depends on the batch. A query that has
// no more whole blocks than its budget picks them all, and gets no scores.
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cute/arch/mma_sm80.hpp>

#include "../quant/vector.cuh"
#include "params.h"

namespace fp8lora::attention {
namespace {

constexpr int kThreads = 256, kWarpBlocks = 16, kHeadsAtOnce = 8;
constexpr int kBlocksAtOnce = kThreads / 32 * kWarpBlocks;

// A warp multiplies 16 blocks' keys by eight heads. A lane loads eight adjacent values of each,
// which shuffles the terms of both alike.
__global__ void __launch_bounds__(kThreads) fp8lora_score_blocks(BlockChoice p) {
  const int query = blockIdx.x, whole = (p.positions[query] + 1) / p.block;
  if (whole <= p.budget) return;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int* pages = p.page_table + p.sequences[query] * p.table_stride;
  for (int first = blockIdx.y * kBlocksAtOnce + threadIdx.x / 32 * kWarpBlocks; first < whole;
       first += gridDim.y * kBlocksAtOnce) {
    const bf16* keys[2];
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int place = (min(first + 8 * half + g, whole - 1) + 1) * p.spacing - 1;
      keys[half] =
          p.keys + pages[place / p.page_size] * p.page_stride + place % p.page_size * p.key_stride;
    }
    float scores[2] = {};
    for (int head = g; head - g < p.heads; head += kHeadsAtOnce) {
      const bf16* asking = p.queries + (int64_t(query) * p.heads + head) * p.dim;
      float d[4] = {};
#pragma unroll 8
      for (int start = 0; start < p.dim; start += 4 * kVector) {
        auto part = [&](const bf16* row, bool is_real) {
          const int column = start + t * kVector;
          return is_real && column < p.dim ? load(row + column) : Vector<bf16>{};
        };
        const auto a = part(keys[0], true), below = part(keys[1], true);
        const auto b = part(asking, head < p.heads);
        CUTE_UNROLL
        for (int i = 0; i < 4; i += 2) {
          cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(
              d[0], d[1], d[2], d[3], a.words[i], below.words[i], a.words[i + 1],
              below.words[i + 1], b.words[i], b.words[i + 1], d[0], d[1], d[2], d[3]);
        }
      }
      CUTE_UNROLL
      for (int i = 0; i < 4; ++i) scores[i / 2] += fmaxf(d[i], 0.f);
    }
    CUTE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float score = reduce_lanes(scores[half], 4, Sum());
      const int own = first + 8 * half + g;
      if (t == 0 && own < whole) p.scores[int64_t(query) * p.most_blocks + own] = score;
    }
  }
}

// The `budget`th largest score, bit by bit. No score is negative, so their bits are in their order.
__device__ __forceinline__ uint32_t lowest_picked(const uint32_t* scores, int count, int budget) {
  using Reduce = cub::BlockReduce<int, kThreads>;
  __shared__ Reduce::TempStorage storage;
  uint32_t lowest = 0;
  for (uint32_t bit = 1u << 30; bit; bit >>= 1) {
    int reaching = 0;
    for (int i = threadIdx.x; i < count; i += kThreads) reaching += scores[i] >= (lowest | bit);
    reaching = Reduce(storage).Sum(reaching);  // in thread 0
    if (__syncthreads_or(threadIdx.x == 0 && reaching >= budget)) lowest |= bit;
  }
  return lowest;
}

__global__ void __launch_bounds__(kThreads) fp8lora_pick_blocks(BlockChoice p) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage storage[2];
  const int query = blockIdx.x, length = p.positions[query] + 1, whole = length / p.block;
  const int width = (p.budget + 1) * p.block, dropped = max(0, whole - p.budget) * p.block;
  int* places = p.places + int64_t(query) * width;

  if (dropped) {  // A thread takes a run of blocks. Of those that tie, the first ones get in.
    const auto* scores = reinterpret_cast<uint32_t*>(p.scores) + int64_t(query) * p.most_blocks;
    const uint32_t lowest = lowest_picked(scores, whole, p.budget);
    const int run = ceil_div(whole, kThreads), first = threadIdx.x * run;
    const int end = min(whole, first + run);
    int above = 0, tied = 0, all_above;
    for (int i = first; i < end; ++i) above += scores[i] > lowest, tied += scores[i] == lowest;
    Scan(storage[0]).ExclusiveSum(above, above, all_above);
    Scan(storage[1]).ExclusiveSum(tied, tied);
    const int room = p.budget - all_above;
    int* next = places + (above + min(tied, room)) * p.block;
    for (int i = first; i < end; ++i) {
      if (scores[i] < lowest || (scores[i] == lowest && tied++ >= room)) continue;
      for (int token = 0; token < p.block; ++token) *next++ = i * p.block + token;
    }
  }
  for (int i = (dropped ? p.budget * p.block : 0) + threadIdx.x; i < width; i += kThreads) {
    places[i] = min(i + dropped, length - 1);
  }
  if (threadIdx.x == 0) p.counts[query] = length - dropped;
}

}  // namespace

void choose_blocks(const BlockChoice& p, int queries, cudaStream_t stream) {
  if (queries == 0) return;
  if (p.most_blocks > p.budget) {
    const int shares =
        std::min(ceil_div(p.most_blocks, kBlocksAtOnce), ceil_div(8 * multiprocessors(), queries));
    fp8lora_score_blocks<<<dim3(queries, shares), kThreads, 0, stream>>>(p);
  }
  fp8lora_pick_blocks<<<queries, kThreads, 0, stream>>>(p);
  check_cuda(cudaGetLastError(), "launching an indexer's choice");
}

}  // namespace fp8lora::attention
