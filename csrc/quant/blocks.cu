// Weights with a scale for each two-dimensional block, up to the whole tensor.
#include <algorithm>

#include "../common.h"
#include "vector.cuh"

namespace fp8lora {
namespace {

constexpr int kThreads = 256;
constexpr int kSliceElements = 128 * 128;  // read twice by one thread block, once from its cache

// A larger block is sliced among thread blocks, which find its scale together in a first launch.
enum class Pass { kBoth, kFindScale, kQuantize };

template <class T, Pass pass>
__global__ void __launch_bounds__(kThreads)
    fp8lora_quantize_blocks(Blocks b, const T* x, int slices, int slice_rows) {
  const int block = blockIdx.x / slices;
  const int grid_columns = ceil_div(b.columns, b.block_columns);
  const int top = block / grid_columns * b.block_rows,
            left = block % grid_columns * b.block_columns;
  const int first_row = top + blockIdx.x % slices * slice_rows;
  const int rows = min(slice_rows, min(top + b.block_rows, b.rows) - first_row);
  const int row_vectors = min(b.block_columns, b.columns - left) / kVector;
  auto for_each_offset = [&](auto&& body) {
#pragma unroll 8
    for (int i = threadIdx.x; i < rows * row_vectors; i += kThreads) {
      body(int64_t(first_row + i / row_vectors) * b.columns + left + i % row_vectors * kVector);
    }
  };

  float scale;
  if constexpr (pass == Pass::kQuantize) {
    scale = b.scale[block];
  } else {
    float amax = 0.f;
    for_each_offset([&](int64_t at) { amax = abs_max(load(x + at), amax); });
    scale = scale_for(reduce_block<0>(amax, Max()));
    if (threadIdx.x == 0 && pass == Pass::kBoth) b.scale[block] = scale;
    // Positive floats are ordered as their bits are, with NaN above them all.
    if (threadIdx.x == 0 && pass == Pass::kFindScale) {
      atomicMax(reinterpret_cast<unsigned*>(b.scale + block), __float_as_uint(scale));
    }
  }
  if constexpr (pass != Pass::kFindScale) {
    const Quantizer quantizer(scale);
    for_each_offset([&](int64_t at) { quantizer.write(b.q + at, load(x + at)); });
  }
}

template <class T>
void launch(const T* x, const Blocks& b, cudaStream_t stream) {
  const int blocks = ceil_div(b.rows, b.block_rows) * ceil_div(b.columns, b.block_columns);
  const int slice_rows = std::max(1, kSliceElements / b.block_columns);
  const int slices = ceil_div(b.block_rows, slice_rows);
  auto run = [&](auto kernel) {
    kernel<<<blocks * slices, kThreads, 0, stream>>>(b, x, slices, slice_rows);
    check_cuda(cudaGetLastError(), "launching the block quantizer");
  };
  if (slices == 1) return run(fp8lora_quantize_blocks<T, Pass::kBoth>);
  check_cuda(cudaMemsetAsync(b.scale, 0, blocks * sizeof(float), stream), "clearing scales");
  run(fp8lora_quantize_blocks<T, Pass::kFindScale>);
  run(fp8lora_quantize_blocks<T, Pass::kQuantize>);
}

}  // namespace

void quantize_blocks(const void* x, Dtype dtype, const Blocks& blocks, cudaStream_t stream) {
  with_type(x, dtype, [&](auto* typed) { launch(typed, blocks, stream); });
}

}  // namespace fp8lora
