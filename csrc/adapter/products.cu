// The products of a wide matrix, activations or their gradient, with one that is only a few ranks
// wide. Reading the wide one is all that they cost.
//
// A block takes 128 rows of the result and one slab of the depth. Its two warpgroups multiply 64
// rows each, and thread 0 refills a stage once both have left it. The blocks of a cluster then add
// up their slabs through distributed shared memory, in a fixed order.
//
//   full[s]   guards stages[s] from the warpgroups until TMA's bytes are in
#include "../hopper/tensor_map.h"
#include "../launch.cuh"
#include "product_stage.cuh"

namespace fp8lora::adapter {
namespace {

template <class C>
struct SharedStorage {
  union {
    typename C::Stage stages[C::kStages];
    float slab[kRows][C::kRanks + 8];  // padded against bank conflicts
  };
  cutlass::arch::ClusterTransactionBarrier full[C::kStages];
};

struct TensorMaps {
  CUtensorMap wide[2], narrow;
};

// The first row, rank and term of this block's share.
struct Corner {
  int row, rank, depth;
};

template <class C>
__device__ __forceinline__ void load_stage(SharedStorage<C>& smem, int index,
                                           const TensorMaps& maps, const Corner& corner, int step) {
  auto& stage = smem.stages[index];
  const int depth = corner.depth + step * Depth::kStep;
  smem.full[index].arrive_and_expect_tx(sizeof(stage));
  CUTE_UNROLL
  for (int i = 0; i < 2 * C::kInputs; ++i) {
    const int row = corner.row + i % 2 * 64;
    load_box(maps.wide[i / 2], smem.full[index], stage.wide[i / 2][i % 2],
             C::kOverTokens ? row : depth, C::kOverTokens ? depth : row);
  }
  load_narrow<C>(stage, smem.full[index], maps.narrow, corner.rank, depth);
}

// The cluster's blocks divide the rows among them.
template <class C>
__device__ __forceinline__ void add_slabs_and_store(const Accumulator<C::kRanks>& sums,
                                                    SharedStorage<C>& smem, const Matrix& out,
                                                    const Corner& corner, int slabs) {
  const int own_row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  CUTE_UNROLL
  for (int i = 0; i < C::kRanks / 2; i += 2) {
    float* pair = &smem.slab[own_row + i / 2 % 2 * 8][i / 4 * 8 + threadIdx.x % 4 * 2];
    *reinterpret_cast<float2*>(pair) = {sums[i], sums[i + 1]};
  }
  cute::cluster_sync();
  constexpr int kQuads = C::kRanks / 4;
  for (int i = cute::block_rank_in_cluster() * kThreads + threadIdx.x; i < kRows * kQuads;
       i += slabs * kThreads) {
    const int row = i / kQuads, column = i % kQuads * 4;
    if (corner.row + row >= out.rows || corner.rank + column >= out.columns) continue;
    float4 parts[Depth::kMaxSlabs] = {}, total = {};
    CUTE_UNROLL
    for (int slab = 0; slab < Depth::kMaxSlabs; ++slab) {
      if (slab >= slabs) continue;
      parts[slab] =
          *static_cast<const float4*>(__cluster_map_shared_rank(&smem.slab[row][column], slab));
    }
    CUTE_UNROLL
    for (const float4& part : parts) {
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    *reinterpret_cast<uint2*>(vector_at(out, corner.row + row, corner.rank + column)) = {
        to_bf16x2(total.x, total.y), to_bf16x2(total.z, total.w)};
  }
  cute::cluster_sync();  // no block may leave while another reads its memory
}

template <class C>
__global__ void __launch_bounds__(kThreads, C::kBlocksPerMultiprocessor)
    fp8lora_adapter_product(Matrix out, Depth depth, Activation f, int* signal,
                            const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& smem = *reinterpret_cast<SharedStorage<C>*>(shared_bytes);
  const int tile = blockIdx.x / depth.slabs, rank_tiles = ceil_div(out.columns, C::kRanks);
  const int slab_size = Depth::kPieces * depth.piece;
  const Corner corner{tile / rank_tiles * kRows, tile % rank_tiles * C::kRanks,
                      int(blockIdx.x % depth.slabs) * slab_size};
  const int steps = ceil_div(min(slab_size, depth.size - corner.depth), Depth::kStep);
  if (threadIdx.x == 0) {
    for (auto& full : smem.full) full.init(1);
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  await_inputs();
  raise_signal(signal);
  if (threadIdx.x == 0) {
    for (int step = 0; step < min(steps, C::kStages); ++step)
      load_stage(smem, step, maps, corner, step);
  }

  Accumulator<C::kRanks> sums = {};
  Cursor<C> at;
  int step = 0;
  do {
    Accumulator<C::kRanks> piece = {};
    const int piece_end = C::kOverTokens ? steps : min(steps, step + depth.piece / Depth::kStep);
    CUTE_NO_UNROLL
    for (; step < piece_end; ++step, at.advance()) {
      smem.full[at.stage].wait(at.phase);
      multiply_stage<C>(piece, smem.stages[at.stage], f);
      __syncthreads();
      if (threadIdx.x == 0 && step + C::kStages < steps) {
        load_stage(smem, at.stage, maps, corner, step + C::kStages);
      }
    }
    CUTE_UNROLL
    for (int i = 0; i < C::kRanks / 2; ++i) sums[i] += piece[i];
  } while (!C::kOverTokens && step < steps);
  add_slabs_and_store(sums, smem, out, corner, depth.slabs);
}

template <class C>
void launch_config(const Matrix& out, const Matrix& x, const Matrix& up, Activation f,
                   const Matrix& narrow, int* signal, cudaStream_t stream) {
  reserve_shared_memory(fp8lora_adapter_product<C>, sizeof(SharedStorage<C>));
  TensorMaps maps{{tensor_map(x, 2, 64, kRowBytes)},
                  tensor_map(narrow, 2, Depth::kStep, kBoxRowBytes)};
  if (up.data) maps.wide[1] = tensor_map(up, 2, 64, kRowBytes);
  const int tiles = ceil_div(out.rows, kRows) * ceil_div(out.columns, C::kRanks);
  // A sum over tokens may take any order, so it takes one wave. Clusters leave a few slots empty.
  const int slots = C::kBlocksPerMultiprocessor * multiprocessors() * 7 / 8;
  const Depth depth(narrow.rows, C::kOverTokens ? std::clamp(slots / tiles, 1, Depth::kMaxSlabs)
                                                : Depth::kMaxSlabs);
  const Grid grid{dim3(tiles * depth.slabs), kThreads, sizeof(SharedStorage<C>), dim3(depth.slabs)};
  launch_early("launching an adapter's product", fp8lora_adapter_product<C>, grid, stream, out,
               depth, f, signal, maps);
}

// As few tiles of ranks as can be, since each reads the wide matrix, and then as narrow.
template <Over over, class... Inputs>
void launch(const Matrix& out, const Inputs&... inputs) {
  const int ranks = ceil_div(out.columns, ceil_div(out.columns, 96));
  if (ranks <= 32) return launch_config<Config<over, 32>>(out, inputs...);
  if (ranks <= 64) return launch_config<Config<over, 64>>(out, inputs...);
  launch_config<Config<over, 96>>(out, inputs...);
}

}  // namespace

void to_ranks(const Matrix& out, const Matrix& x, const Matrix& factor, int* signal,
              cudaStream_t stream) {
  if (x.rows <= kFewTokens) return to_ranks_for_few_tokens(out, x, factor, signal, stream);
  launch<Over::kFeatures>(out, x, Matrix{}, Activation{}, factor, signal, stream);
}

void over_tokens(const Matrix& out, const Matrix& x, const Matrix& up, Activation f,
                 const Matrix& low, cudaStream_t stream) {
  if (up.data) return launch<Over::kGatedTokens>(out, x, up, f, low, nullptr, stream);
  launch<Over::kTokens>(out, x, up, f, low, nullptr, stream);
}

}  // namespace fp8lora::adapter
