// From tokens to their experts' rows, and back again as a weighted sum.
#include "../quant/row_kernel.cuh"
#include "params.h"

namespace fp8lora {
namespace {

// A row is read once, and written for each of its token's experts.
__global__ void __launch_bounds__(kMaxRowThreads) fp8lora_spread(Spread s) {
  await_inputs();
  const int64_t* places = row_of(s.places, s.count);
  for (int i = threadIdx.x; i < s.vectors; i += blockDim.x) {
    const uint4 vector = row_of(s.x, s.vectors)[i];
#pragma unroll 8
    for (int choice = 0; choice < s.count; ++choice) s.y[places[choice] * s.vectors + i] = vector;
  }
  for (int i = threadIdx.x; i < s.groups * s.count; i += blockDim.x) {
    const int64_t first = int64_t(i / s.count) * gridDim.x;
    s.y_scale[first * s.count + places[i % s.count]] = s.x_scale[first + own_token()];
  }
}

__global__ void __launch_bounds__(kMaxRowThreads)
    fp8lora_gather(Rows rows, const bf16* x, Gather from) {
  await_inputs();
  const bf16* source = x + from.tokens[own_token()] * rows.width;
  rows.column_scale += from.experts[own_token()] * rows.width;
  RowQuantizer<> quantizer(rows);
  for_each_vector<4>(
      rows.width, [&](int column) { return load(source + column); },
      [&](int column, const Vector<bf16>& vector) { quantizer.add(column, vector); });
  quantizer.finish();
}

// A token's rows are added in the router's order, with no atomics.
__global__ void __launch_bounds__(kMaxRowThreads)
    fp8lora_combine(Rows rows, const bf16* x, Combine from, bf16* y) {
  await_inputs();
  const int64_t* places = row_of(from.places, from.count);
  for (int column = kVector * threadIdx.x; column < rows.width; column += kVector * blockDim.x) {
    bf16* out = row_of(y, rows.width) + column;
    const Vector<bf16> before = from.adds_to_out ? load(out) : Vector<bf16>{};
    Vector<float> sum = {};
#pragma unroll 4
    for (int choice = 0; choice < from.count; ++choice) {
      const Vector<bf16> row = load(x + places[choice] * rows.width + column);
      const float weight = from.weights ? row_of(from.weights, from.count)[choice] : 1.f;
      sum = generate<float>([&](int i) { return fmaf(weight, row[i], sum[i]); });
    }
    const Vector<bf16> rounded = generate<bf16>([&](int i) { return sum[i]; });
    store(out, from.adds_to_out ? generate<bf16>([&](int i) { return before[i] + rounded[i]; })
                                : rounded);
  }
}

}  // namespace

void spread(const Spread& s, int tokens, cudaStream_t stream) {
  if (tokens == 0) return;
  Grid grid{dim3(tokens), unsigned(std::min(32 * ceil_div(s.vectors, 32), kMaxRowThreads))};
  grid.has_few_tokens = tokens <= kFewTokens;
  launch_early("launching the copy to the experts' rows", fp8lora_spread, grid, stream, s);
}

void gather(const bf16* x, const Gather& from, const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_gather, rows, stream, x, from);
}

void combine(const bf16* x, const Combine& from, bf16* y, const Rows& rows, cudaStream_t stream) {
  launch_warps(fp8lora_combine, rows, ceil_div(rows.width, 32 * kVector), stream, x, from, y);
}

}  // namespace fp8lora
