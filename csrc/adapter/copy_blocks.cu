// Packs a layer's adapters for its GEMMs, or unpacks their gradients, in one launch. As separate
// casts and copies, these small matrices would cost the host more time than the GEMMs take.
#include "../launch.cuh"
#include "../quant/vector.cuh"
#include "params.h"

namespace fp8lora::adapter {
namespace {

constexpr int kThreads = 256, kThreadBlocks = 64, kBatch = 32;

struct Batch {
  Block blocks[kBatch];
};

// A thread takes eight ranks of one feature. In their place they are one aligned vector, whose end
// is padding if the part has fewer `ranks` left.
template <bool unpack, class T>
__device__ __forceinline__ void copy_vector(bf16* place, T* __restrict__ own, int rank_step,
                                            int ranks, float factor) {
  if constexpr (unpack) {
    const Vector<bf16> values = load(place);
    if (rank_step == 1 && ranks >= kVector && reinterpret_cast<uintptr_t>(own) % 16 == 0) {
      return store(own, generate<T>([&](int j) { return factor * values[j]; }));
    }
    CUTE_UNROLL
    for (int j = 0; j < kVector; ++j) {
      if (j < ranks) own[j * rank_step] = factor * values[j];
    }
  } else {
    auto value = [&](int j) { return j < ranks ? factor * float(own[j * rank_step]) : 0.f; };
    store(place, generate<bf16>(value));
  }
}

template <bool unpack, class T>
__device__ __forceinline__ void copy(const Block& b, T* part) {
  const bool ranks_are_rows = b.row_stride == 1;
  const int ranks = ranks_are_rows ? b.rows : b.columns,
            features = ranks_are_rows ? b.columns : b.rows;
  const int rank_step = ranks_are_rows ? b.columns : 1,
            feature_step = ranks_are_rows ? 1 : b.columns;
  const int vectors = ceil_div(ranks, kVector), pitch = max(b.row_stride, b.column_stride);
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < vectors * features;
       i += kThreadBlocks * kThreads) {
    const int feature = i / vectors, first = i % vectors * kVector;
    copy_vector<unpack>(b.corner + feature * pitch + first,
                        part + feature * feature_step + first * rank_step, rank_step, ranks - first,
                        b.factor);
  }
}

template <bool unpack>
__global__ void __launch_bounds__(kThreads)
    fp8lora_copy_blocks(const __grid_constant__ Batch batch) {
  await_inputs();
  const Block& b = batch.blocks[blockIdx.y];
  with_type(b.part, [&](auto* part) { copy<unpack>(b, part); });
}

template <bool unpack>
__global__ void __launch_bounds__(kThreads) fp8lora_copy_stack(StackedBlock b) {
  await_inputs();
  const uint32_t vectors = ceil_div(b.ranks, kVector), i = blockIdx.x * kThreads + threadIdx.x;
  const int first = i % vectors * kVector, inner = i / vectors % b.inner;
  const int outer = i / vectors / b.inner;
  if (outer >= b.outer) return;
  with_type(b.part, [&](auto* part) {
    copy_vector<unpack>(b.corner + outer * b.outer_stride + inner * b.inner_stride + first,
                        part + (int64_t(outer) * b.ranks + first) * b.inner + inner, b.inner,
                        b.ranks - first, b.factor);
  });
}

}  // namespace

void copy_stack(const StackedBlock& b, bool unpack, cudaStream_t stream) {
  const Grid grid{dim3(ceil_div(b.outer * b.inner * ceil_div(b.ranks, kVector), kThreads)),
                  kThreads};
  launch_early("launching the experts' adapters' copy",
               unpack ? fp8lora_copy_stack<true> : fp8lora_copy_stack<false>, grid, stream, b);
}

void copy_blocks(const std::vector<Block>& blocks, bool unpack, cudaStream_t stream) {
  const auto kernel = unpack ? fp8lora_copy_blocks<true> : fp8lora_copy_blocks<false>;
  for (size_t first = 0; first < blocks.size(); first += kBatch) {
    const unsigned count = std::min<size_t>(kBatch, blocks.size() - first);
    Batch batch;
    std::copy_n(blocks.begin() + first, count, batch.blocks);
    const Grid grid{dim3(kThreadBlocks, count), kThreads};
    launch_early("launching the adapters' copy", kernel, grid, stream, batch);
  }
}

}  // namespace fp8lora::adapter
