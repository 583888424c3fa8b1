// Packs a layer's adapters for its GEMMs, or unpacks their gradients, in one launch. As separate
// casts and copies, these small matrices would cost the host more time than the GEMMs take.
#include <algorithm>

#include "../common.h"
#include "params.h"

namespace fp8lora {
namespace {

constexpr int kThreads = 256, kThreadBlocks = 128, kBatch = 32;

struct Batch {
  Block blocks[kBatch];
};

template <class T>
__device__ void copy(const Block& b, T* __restrict__ part, bf16* __restrict__ corner, bool unpack) {
#pragma unroll 4
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < b.rows * b.columns;
       i += kThreadBlocks * kThreads) {
    bf16& place = corner[int64_t(i / b.columns) * b.pitch + i % b.columns];
    if (unpack) {
      part[i] = float(place) * b.factor;
    } else {
      place = float(part[i]) * b.factor;
    }
  }
}

template <bool unpack>
__global__ void __launch_bounds__(kThreads)
    fp8lora_copy_blocks(const __grid_constant__ Batch batch) {
  const Block& b = batch.blocks[blockIdx.y];
  if (b.is_fp32) {
    copy(b, static_cast<float*>(b.part), b.corner, unpack);
  } else {
    copy(b, static_cast<bf16*>(b.part), b.corner, unpack);
  }
}

}  // namespace

void copy_blocks(const std::vector<Block>& blocks, bool unpack, cudaStream_t stream) {
  const auto kernel = unpack ? fp8lora_copy_blocks<true> : fp8lora_copy_blocks<false>;
  for (size_t first = 0; first < blocks.size(); first += kBatch) {
    const unsigned count = std::min<size_t>(kBatch, blocks.size() - first);
    Batch batch;
    std::copy_n(blocks.begin() + first, count, batch.blocks);
    kernel<<<dim3(kThreadBlocks, count), kThreads, 0, stream>>>(batch);
    check_cuda(cudaGetLastError(), "launching the adapters' copy");
  }
}

}  // namespace fp8lora
