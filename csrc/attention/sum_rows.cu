// Gives each sequence a copy of the keys that it shares, and adds those copies' gradients up again.
#include "../quant/vector.cuh"
#include "params.h"

namespace fp8lora::attention {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads)
    fp8lora_sum_rows(Matrix x, const int* rows, const int* offsets, Matrix out) {
  const int first = offsets ? offsets[blockIdx.x] : blockIdx.x;
  const int end = offsets ? offsets[blockIdx.x + 1] : first + 1;
  for (int column = kVector * threadIdx.x; column < x.columns; column += kVector * kThreads) {
    Vector<float> sum = {};
#pragma unroll 4
    for (int i = first; i < end; ++i) {
      const auto part = load(reinterpret_cast<const bf16*>(vector_at(x, rows[i], column)));
      sum = generate<float>([&](int j) { return sum[j] + part[j]; });
    }
    store(reinterpret_cast<bf16*>(vector_at(out, blockIdx.x, column)),
          generate<bf16>([&](int j) { return sum[j]; }));
  }
}

}  // namespace

void sum_rows(const Matrix& x, const int* rows, const int* offsets, const Matrix& out,
              cudaStream_t stream) {
  fp8lora_sum_rows<<<out.rows, kThreads, 0, stream>>>(x, rows, offsets, out);
  check_cuda(cudaGetLastError(), "launching the sum of rows");
}

}  // namespace fp8lora::attention
