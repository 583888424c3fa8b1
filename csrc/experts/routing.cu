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

constexpr int kGatheredRows = 8;

// A thread keeps one vector of its expert's scales, and quantizes those columns of eight rows at a
// time. Blocks that run together take the same part of every expert's rows. Those are about the
// same tokens, so that x comes from L2 for all but one of a token's experts.
__global__ void __launch_bounds__(Gather::kMaxWidth / kVector)
    fp8lora_gather(Rows rows, const bf16* x, Gather from) {
  // Each warp's largest magnitude in each row, as bits, which are in the same order.
  __shared__ uint32_t largest[2][32][kGatheredRows];
  await_inputs();
  const int expert = blockIdx.x, lane = threadIdx.x % 32, own_row = lane % kGatheredRows;
  const int start = expert ? from.ends[expert - 1] : 0, end = from.ends[expert];
  const int64_t batches = ceil_div(end - start, kGatheredRows);
  const int first_batch = batches * blockIdx.y / gridDim.y;
  const int end_batch = batches * (blockIdx.y + 1) / gridDim.y;
  const int column = min(kVector * threadIdx.x, rows.width - kVector);  // spare threads repeat work
  const Vector<float> scales = load(rows.column_scale + expert * rows.width + column);

  for (int batch = first_batch; batch < end_batch; ++batch) {
    const int first = start + batch * kGatheredRows;
    const int token = from.tokens[min(first + own_row, end - 1)];
    Vector<bf16> values[kGatheredRows];
    CUTE_UNROLL
    for (int row = 0; row < kGatheredRows; ++row) {
      values[row] = load(x + int64_t(__shfl_sync(~0u, token, row)) * rows.width + column);
    }
    CUTE_UNROLL
    for (int row = 0; row < kGatheredRows; ++row) {
      values[row] = generate<bf16>([&](int i) { return values[row][i] * scales[i]; });
      const uint32_t bits = __reduce_max_sync(~0u, __float_as_uint(abs_max(values[row])));
      if (lane == 0) largest[batch % 2][threadIdx.x / 32][row] = bits;
    }
    __syncthreads();
    uint32_t bits = 0;
    CUTE_NO_UNROLL
    for (int warp = lane / kGatheredRows; warp < blockDim.x / 32; warp += 32 / kGatheredRows) {
      bits = max(bits, largest[batch % 2][warp][own_row]);
    }
    for (int apart = kGatheredRows; apart < 32; apart *= 2) {
      bits = max(bits, __shfl_xor_sync(~0u, bits, apart));
    }
    const float scale = scale_for(__uint_as_float(bits), rows.amax_bound);
    if (threadIdx.x < min(kGatheredRows, end - first)) rows.scale[first + own_row] = scale;
    const Quantizer quantizer(scale);
    CUTE_UNROLL
    for (int row = 0; row < kGatheredRows; ++row) {
      const Quantizer own = quantizer.of_lane(row);
      if (first + row < end && column == kVector * threadIdx.x) {
        own.write(rows.q + int64_t(first + row) * rows.width + column, values[row]);
      }
    }
  }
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
  if (rows.tokens == 0) return;
  const int parts = std::min(ceil_div(rows.tokens, from.experts * 2 * kGatheredRows), 1024);
  const Grid grid{dim3(from.experts, parts), 32u * ceil_div(rows.width, 32 * kVector)};
  launch_early("launching the gathering quantizer", fp8lora_gather, grid, stream, rows, x, from);
}

void combine(const bf16* x, const Combine& from, bf16* y, const Rows& rows, cudaStream_t stream) {
  launch_warps(fp8lora_combine, rows, ceil_div(rows.width, 32 * kVector), stream, x, from, y);
}

}  // namespace fp8lora
