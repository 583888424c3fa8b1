// Packs a layer's adapters for its GEMMs, or unpacks their gradients, in one launch. As separate
// casts and copies, these small matrices would cost the host more time than the GEMMs take.
#include "../launch.cuh"
#include "params.h"

namespace fp8lora::adapter {
namespace {

constexpr int kThreads = 256, kThreadBlocks = 64, kBatch = 32, kRows = 8;

struct Batch {
  Block blocks[kBatch];
};

// A thread takes eight rows of one column, which lie side by side in a column-major place.
template <class T>
__device__ void copy(const Block& b, T* __restrict__ part, bf16* __restrict__ corner, bool unpack) {
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < ceil_div(b.rows, kRows) * b.columns;
       i += kThreadBlocks * kThreads) {
    const int first = i / b.columns * kRows, column = i % b.columns;
    auto of_part = [&](int row) -> T& { return part[row * b.columns + column]; };
    auto place = [&](int row) -> bf16& {
      return corner[row * b.row_stride + column * b.column_stride];
    };
    float values[kRows];
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      const int row = min(first + j, b.rows - 1);
      values[j] = b.factor * (unpack ? float(place(row)) : float(of_part(row)));
    }
#pragma unroll
    for (int j = 0; j < kRows; ++j) {
      if (first + j >= b.rows) break;
      if (unpack) {
        of_part(first + j) = values[j];
      } else {
        place(first + j) = values[j];
      }
    }
  }
}

template <bool unpack>
__global__ void __launch_bounds__(kThreads)
    fp8lora_copy_blocks(const __grid_constant__ Batch batch) {
  await_inputs();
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
    const Grid grid{dim3(kThreadBlocks, count), kThreads};
    launch_early("launching the adapters' copy", kernel, grid, stream, batch);
  }
}

}  // namespace fp8lora::adapter
