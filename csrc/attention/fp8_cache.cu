// Rounds keys and values to FP8: into a sampler's pages, or for the trainer, back to bf16.
// A warp takes one token's head, and blockIdx.y says whether it is the key or the value.
#include "../launch.cuh"
#include "../quant/vector.cuh"
#include "fp8_cache.cuh"
#include "params.h"

namespace fp8lora::attention {
namespace {

constexpr int kWarps = 8;
constexpr int kStride = 32 * kVector, kVectors = 512 / kStride;  // that a lane holds, at most

// The power of two that puts the largest value between 128 and 256.
__device__ __forceinline__ float scale_of(const Vector<bf16> (&parts)[kVectors]) {
  float amax = 0x1p-100f;
  CUTE_UNROLL
  for (const auto& part : parts) amax = abs_max(part, amax);
  amax = reduce_lanes(amax, 32, Max());
  return __uint_as_float(__float_as_uint(amax) & 0x7f800000) * 0x1p-7f;
}

__global__ void __launch_bounds__(32 * kWarps)
    fp8lora_round_heads(const __grid_constant__ Rounding p) {
  await_inputs();
  const Matrix& from = blockIdx.y ? p.v : p.k;
  const int heads = from.columns / p.dim, first = threadIdx.x % 32 * kVector;
  const int64_t item = int64_t(blockIdx.x) * kWarps + threadIdx.x / 32;
  const int token = item / heads, head = item % heads;
  if (token >= from.rows) return;

  Vector<bf16> parts[kVectors] = {};
  CUTE_UNROLL
  for (int i = 0, column = first; i < kVectors && column < p.dim; ++i, column += kStride) {
    parts[i] = load(reinterpret_cast<const bf16*>(vector_at(from, token, head * p.dim + column)));
  }
  const float scale = scale_of(parts);
  auto for_each_part = [&](int width, auto&& store) {
    CUTE_UNROLL
    for (int i = 0, column = first; i < kVectors && column < width; ++i, column += kStride) {
      uint2 bytes;
      Quantizer(scale).write(reinterpret_cast<uint8_t*>(&bytes), parts[i]);
      store(column, bytes);
    }
  };

  if (p.rounded) {
    bf16* to = p.rounded + (int64_t(blockIdx.y) * from.rows * heads + item) * p.dim;
    return for_each_part(p.dim, [&](int column, uint2 bytes) {
      *reinterpret_cast<uint4*>(to + column) = widened(bytes, kRestore, scale);
    });
  }
  const Fp8Pages& to = p.pages;
  const int64_t slot = p.slots[token];
  if (slot < 0) return;
  const int64_t start = slot / to.page_size * to.page_bytes + head * to.head_bytes;
  const int place = slot % to.page_size;
  for_each_part(to.dim, [&](int column, uint2 bytes) {
    *reinterpret_cast<uint2*>(to.data[blockIdx.y] + start + place * to.token_bytes + column) =
        bytes;
  });
  if (first == 0) to.scales[start / sizeof(float) + 2 * place + blockIdx.y] = scale;
}

}  // namespace

void round_heads(const Rounding& p, cudaStream_t stream) {
  const int64_t items = int64_t(p.k.rows) * (p.k.columns / p.dim);
  if (items == 0) return;
  const Grid grid{dim3((items + kWarps - 1) / kWarps, 2), 32 * kWarps, 0, dim3(1),
                  p.k.rows <= kFewTokens};
  launch_early("launching the rounding of heads", fp8lora_round_heads, grid, stream, p);
}

}  // namespace fp8lora::attention
