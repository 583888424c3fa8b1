// From tokens to their experts' rows, quantized on the way, and back again as a weighted sum.
#include "../quant/row_kernel.cuh"
#include "params.h"

namespace fp8lora {
namespace {

__global__ void __launch_bounds__(kMaxRowThreads)
    fp8lora_gather(Rows rows, const bf16* x, Gather from, bf16* y) {
  await_inputs();
  const bf16* source = x + from.tokens[own_token()] * rows.width;
  if (rows.column_scale) rows.column_scale += from.experts[own_token()] * rows.width;
  RowQuantizer<> quantizer(rows);
  for_each_vector<4>(
      rows.width, [&](int column) { return load(source + column); },
      [&](int column, const Vector<bf16>& vector) {
        y ? quantizer.write(y, column, vector) : quantizer.add(column, vector);
      });
  quantizer.finish();
}

// A token's rows are added in the router's order, with no atomics.
__global__ void __launch_bounds__(kMaxRowThreads)
    fp8lora_combine(Rows rows, const bf16* x, Combine from, bf16* y) {
  await_inputs();
  const int64_t* places = row_of(from.places, from.count);
  for (int column = kVector * threadIdx.x; column < rows.width; column += kVector * blockDim.x) {
    Vector<float> sum = {};
#pragma unroll 4
    for (int choice = 0; choice < from.count; ++choice) {
      const Vector<bf16> row = load(x + places[choice] * rows.width + column);
      const float weight = from.weights ? row_of(from.weights, from.count)[choice] : 1.f;
      sum = generate<float>([&](int i) { return fmaf(weight, row[i], sum[i]); });
    }
    store(row_of(y, rows.width) + column, generate<bf16>([&](int i) { return sum[i]; }));
  }
}

}  // namespace

void gather(const bf16* x, const Gather& from, bf16* y, const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_gather, rows, stream, x, from, y);
}

void combine(const bf16* x, const Combine& from, bf16* y, const Rows& rows, cudaStream_t stream) {
  launch_warps(fp8lora_combine, rows, ceil_div(rows.width, 32 * kVector), stream, x, from, y);
}

}  // namespace fp8lora
