// Attention for one new token of each sequence, over a paged cache. It gives the bits that
// FlashAttention 3 gives the trainer, by rounding where that does: keys come in blocks of 128, the
// last block first, and each lane of a quad keeps its own share of the softmax's sum. Unlike that
// kernel it needs no scheduling pass, starts early, and lets the kernels after it start early.
//
// A block takes one key head, and up to 8 of its query heads as mma's rows. Each warp loads and
// scores 32 of a block's keys. Every warp then takes the whole softmax, and a quarter of the
// values' columns. Tiles of keys and of values alternate in a ring of three.
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "../hopper/tile.cuh"
#include "../launch.cuh"
#include "params.h"

namespace fp8lora::attention {
namespace {

constexpr int kKeys = 128, kThreads = 128, kHeads = 8;
constexpr int kRun = 16;  // keys that lie in one page, whatever its size

template <int dim>
struct SharedStorage {
  using Tile = uint8_t[kKeys * dim * 2];
  Tile tiles[3];
  float2 scores[kKeys / 8][32];  // as each lane holds them
};

// Where a lane's 16 bytes lie in a tile. Its own key and chunk share no bit with the constants that
// are added to them, so that a step costs one XOR.
class Place {
 public:
  __device__ Place(uint32_t key, uint32_t chunk)
      : own_(chunk / 8 * kKeys * kRowBytes + swizzled<kRowBytes>(key, chunk % 8)) {}

  __device__ __forceinline__ uint32_t plus(int keys, int chunks) const {
    return (own_ ^ (keys ^ chunks) % 8 * 16) + (chunks / 8 * kKeys + keys) * kRowBytes;
  }

 private:
  const uint32_t own_;
};

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float flushed_product(float a, float b) {
  asm("mul.rn.ftz.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// d += a @ b over a depth of 16. Only the upper 8 of mma's rows, `x` and `y`, are used.
__device__ __forceinline__ void mma(float4& d, const uint32_t* a, const uint32_t* b) {
  cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(d.x, d.y, d.z, d.w, a[0], 0, a[1], 0, b[0], b[1], d.x,
                                            d.y, d.z, d.w);
}

// One head's keys and values of one sequence.
template <int dim>
class Pages {
 public:
  // Where this warp's keys of a block lie. It is looked up a block before it is needed.
  struct Share {
    int first, pages[2];
  };

  __device__ Pages(const Decode& p, int head)
      : count(p.key_counts[blockIdx.y]), p_(p), head_(head) {}

  __device__ __forceinline__ Share look_up(int block) const {
    const int first = block * kKeys + threadIdx.x / 32 * 32;
    return {first, {page_of(first), page_of(first + kRun)}};
  }

  // Keys past the end become zeros: a page's unused rows may hold NaN.
  __device__ __forceinline__ void load(uint8_t* tile, const bf16* from, const Share& share) const {
    constexpr int kChunks = dim / 8, kRowsAtOnce = 32 / kChunks;
    const int chunk = threadIdx.x % kChunks, own_row = threadIdx.x % 32 / kChunks;
    const Place place(threadIdx.x / 32 * 32 + own_row, chunk);
    const int keys_left = count - share.first - own_row;
    CUTE_UNROLL
    for (int run = 0; run < 2 && share.first >= 0; ++run) {
      const bf16* start = from + offset(share.pages[run], share.first + run * kRun + own_row);
      CUTE_UNROLL
      for (int row = 0; row < kRun; row += kRowsAtOnce) {
        cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
            reinterpret_cast<const uint4*>(start + row * p_.token_stride)[chunk],
            *reinterpret_cast<uint4*>(tile + place.plus(run * kRun + row, 0)),
            run * kRun + row < keys_left);
      }
    }
    cute::cp_async_fence();
  }

  __device__ __forceinline__ void prefetch_newest() const {
    const int key = count - 1 - threadIdx.x;
    if (key < 0) return;
    const int64_t at = offset(page_of(key), key);
    for (int column = 0; column < dim; column += 64) {
      prefetch(p_.keys + at + column);
      prefetch(p_.values + at + column);
    }
  }

  const int count;

 private:
  __device__ __forceinline__ int page_of(int key) const {
    if (key < 0 || key >= count) return 0;
    return p_.page_table[blockIdx.y * p_.table_stride + key / p_.page_size];
  }

  __device__ __forceinline__ int64_t offset(int page, int key) const {
    const int row = key - key / p_.page_size * p_.page_size.value;
    return page * p_.page_stride + head_ * p_.head_stride + row * p_.token_stride;
  }

  const Decode& p_;
  const int head_;
};

template <int dim>
__device__ __forceinline__ void score(const uint32_t (&q)[dim / 8], const uint8_t* keys,
                                      int keys_left, SharedStorage<dim>& smem) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const Place place(32 * warp + lane % 8, lane / 8);
  float4 scores[4] = {};
  CUTE_UNROLL
  for (int chunk = 0; chunk < dim / 8; chunk += 4) {
    Fragment k[4];
    CUTE_UNROLL
    for (int j = 0; j < 4; ++j) {
      load_matrices<cute::SM75_U32x4_LDSM_N>(keys + place.plus(8 * j, chunk), k[j]);
    }
    CUTE_UNROLL
    for (int i = 0; i < 8; ++i) mma(scores[i % 4], q + chunk + i / 4 * 2, k[i % 4] + i / 4 * 2);
  }
  CUTE_UNROLL
  for (int j = 0; j < 4; ++j) {
    const int key = 32 * warp + 8 * j + lane % 4 * 2;
    smem.scores[4 * warp + j][lane] = {key < keys_left ? scores[j].x : -INFINITY,
                                       key + 1 < keys_left ? scores[j].y : -INFINITY};
  }
}

// A row's running softmax, and this warp's columns of its weighted values.
template <int dim>
class Average {
 public:
  __device__ __forceinline__ void add(const SharedStorage<dim>& smem, const uint8_t* values,
                                      float log2_scale) {
    const int lane = threadIdx.x % 32;
    const Place place(lane % 16, first_chunk() + lane / 16);
    const float before = largest_;
    float2 scores[kKeys / 8];
    CUTE_UNROLL
    for (int j = 0; j < kKeys / 8; ++j) {
      scores[j] = smem.scores[j][lane];
      largest_ = fmaxf(largest_, fmaxf(scores[j].x, scores[j].y));
    }
    for (int other : {2, 1}) largest_ = fmaxf(largest_, __shfl_xor_sync(~0u, largest_, other));
    const float decay = fast_exp2(__fmul_rn(before - largest_, log2_scale));
    const float shift = __fmul_rn(largest_, log2_scale);
    scale_sums(decay);

    uint32_t weights[kKeys / 8];
    CUTE_UNROLL
    for (int j = 0; j < kKeys / 8; ++j) {
      const float x = fast_exp2(fmaf(scores[j].x, log2_scale, -shift));
      const float y = fast_exp2(fmaf(scores[j].y, log2_scale, -shift));
      total_ = (j == 0 ? fmaf(total_, decay, x) : total_ + x) + y;
      weights[j] = to_bf16x2(x, y);
    }
    CUTE_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      CUTE_UNROLL
      for (int chunk = 0; chunk < kChunks; chunk += 2) {
        Fragment v;
        load_matrices<cute::SM75_U16x8_LDSM_T>(values + place.plus(16 * step, chunk), v);
        mma(sums_[chunk], weights + 2 * step, v);
        mma(sums_[chunk + 1], weights + 2 * step, v + 2);
      }
    }
  }

  __device__ __forceinline__ void store(bf16* row, bool is_wanted) {
    for (int other : {2, 1}) total_ += __shfl_xor_sync(~0u, total_, other);
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(total_));
    scale_sums(total_ > 0.f ? inverse : 0.f);
    CUTE_UNROLL
    for (int chunk = 0; chunk < kChunks && is_wanted; ++chunk) {
      reinterpret_cast<uint32_t*>(row)[4 * (first_chunk() + chunk) + threadIdx.x % 4] =
          to_bf16x2(sums_[chunk].x, sums_[chunk].y);
    }
  }

 private:
  static constexpr int kChunks = dim / 32;
  __device__ static int first_chunk() { return threadIdx.x / 32 * kChunks; }

  __device__ __forceinline__ void scale_sums(float factor) {
    CUTE_UNROLL
    for (float4& sum : sums_) {
      sum.x = flushed_product(sum.x, factor);
      sum.y = flushed_product(sum.y, factor);
    }
  }

  float largest_ = -INFINITY, total_ = 0.f;
  float4 sums_[kChunks] = {};
};

template <int dim>
__global__ void __launch_bounds__(kThreads)
    fp8lora_decode_attention(const __grid_constant__ Decode p, float log2_scale) {
  extern __shared__ __align__(128) uint8_t shared_bytes[];
  auto& smem = *reinterpret_cast<SharedStorage<dim>*>(shared_bytes);
  start_next_kernel();
  const int group = p.heads / p.kv_heads, member = blockIdx.z * kHeads + threadIdx.x % 32 / 4;
  const int64_t row = (int64_t(blockIdx.y) * p.heads + blockIdx.x * group + member) * dim;
  const Pages<dim> pages(p, blockIdx.x);
  int block = ceil_div(pages.count, kKeys) - 1;
  const auto newest = pages.look_up(block);
  auto next = pages.look_up(block - 1);
  pages.prefetch_newest();
  await_previous_kernel();

  uint32_t q[dim / 8] = {};
  CUTE_UNROLL
  for (int chunk = 0; chunk < dim / 8 && member < group; ++chunk) {
    q[chunk] = reinterpret_cast<const uint32_t*>(p.q + row)[4 * chunk + threadIdx.x % 4];
  }
  uint8_t *keys = smem.tiles[0], *values = smem.tiles[1], *next_keys = smem.tiles[2];
  pages.load(keys, p.keys, newest);
  pages.load(values, p.values, newest);
  pages.load(next_keys, p.keys, next);

  Average<dim> average;
  for (; block >= 0; --block) {
    const auto after_next = pages.look_up(block - 2);
    cute::cp_async_wait<2>();
    __syncwarp();
    score<dim>(q, keys, pages.count - block * kKeys, smem);
    __syncwarp();
    pages.load(keys, p.values, next);
    cute::cp_async_wait<2>();
    __syncthreads();
    average.add(smem, values, log2_scale);
    __syncthreads();
    pages.load(values, p.keys, next = after_next);
    uint8_t* const next_values = keys;
    keys = next_keys;
    next_keys = values;
    values = next_values;
  }
  average.store(p.out + row, member < group);
}

template <int dim>
void launch(const Decode& p, cudaStream_t stream) {
  reserve_shared_memory(fp8lora_decode_attention<dim>, sizeof(SharedStorage<dim>));
  const dim3 blocks(p.kv_heads, p.sequences, ceil_div(p.heads / p.kv_heads, kHeads));
  launch_early("launching decode attention", fp8lora_decode_attention<dim>,
               {blocks, kThreads, sizeof(SharedStorage<dim>), dim3(1), true}, stream, p,
               float(p.scale * M_LOG2E));
}

}  // namespace

void decode(const Decode& p, cudaStream_t stream) {
  if (p.page_size.value % kRun == 0 && p.dim == 64) return launch<64>(p, stream);
  if (p.page_size.value % kRun == 0 && p.dim == 128) return launch<128>(p, stream);
  throw std::invalid_argument("fp8lora: no decode kernel has this size of head or of page");
}

}  // namespace fp8lora::attention
