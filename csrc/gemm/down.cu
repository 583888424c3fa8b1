// The adapter's down-projection while decoding. The GEMM needs it only after its last stage, so
// this kernel lets the GEMM start at once, and runs in the shadow of the weight's stream.
#include <algorithm>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "../common.h"
#include "params.h"

namespace fp8lora::gemm {
namespace {

constexpr int kWarps = 8;  // they split the depth, as do the blocks of a cluster
constexpr int kTokens = 16, kRanks = 8;
constexpr int kLoadsInFlight = 8;
constexpr int kWarpVectors = 4 * kLoadsInFlight;  // of 8 values, along the depth
constexpr int kMaxSplits = 8;

__device__ const uint4* row_of(const Matrix& matrix, int row) {
  const auto* bytes = static_cast<const uint8_t*>(matrix.data);
  return reinterpret_cast<const uint4*>(bytes + min(row, matrix.rows - 1) * matrix.pitch);
}

__global__ void __launch_bounds__(32 * kWarps, 2) fp8lora_down(Matrix low, Matrix x, Matrix down) {
  asm volatile("griddepcontrol.launch_dependents;");
  cute::cluster_arrive_relaxed();
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int token = blockIdx.y * kTokens, rank = blockIdx.x * kRanks, vectors = x.columns / 8;
  const uint4* rows[] = {row_of(x, token + g), row_of(x, token + g + 8), row_of(down, rank + g)};

  // A sum does not care about its order, so 16 adjacent bytes serve as two mma fragments.
  float d[4] = {};
  auto multiply = [&](uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                      uint32_t b1) {
    cute::SM80_16x8x16_F32BF16BF16F32_TN::fma(d[0], d[1], d[2], d[3], a0, a1, a2, a3, b0, b1, d[0],
                                              d[1], d[2], d[3]);
  };
  for (int first = kWarpVectors * (kWarps * blockIdx.z + warp); first < vectors;
       first += kWarpVectors * kWarps * gridDim.z) {
    uint4 loaded[kLoadsInFlight][3];
    CUTE_UNROLL
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int vector = first + 4 * i + t;
      CUTE_UNROLL
      for (int j = 0; j < 3; ++j)
        loaded[i][j] = vector < vectors ? __ldg(rows[j] + vector) : uint4{};
    }
    CUTE_UNROLL
    for (const auto& v : loaded) {
      multiply(v[0].x, v[1].x, v[0].y, v[1].y, v[2].x, v[2].y);
      multiply(v[0].z, v[1].z, v[0].w, v[1].w, v[2].z, v[2].w);
    }
  }

  __shared__ float warp_sums[kWarps][kTokens * kRanks], block_sums[kMaxSplits][kTokens * kRanks];
  CUTE_UNROLL
  for (int i = 0; i < 4; ++i) warp_sums[warp][(g + i / 2 * 8) * kRanks + 2 * t + i % 2] = d[i];
  __syncthreads();
  cute::cluster_wait();  // the first block has started, so its memory can be written
  const int at = threadIdx.x, row = token + at / kRanks;
  if (at < kTokens * kRanks) {
    float sum = 0;
    for (const auto& part : warp_sums) sum += part[at];
    *static_cast<float*>(__cluster_map_shared_rank(&block_sums[blockIdx.z][at], 0)) = sum;
  }
  cute::cluster_sync();
  if (blockIdx.z == 0 && at < kTokens * kRanks && row < low.rows) {
    float sum = 0;
    for (int split = 0; split < gridDim.z; ++split) sum += block_sums[split][at];
    auto* out = static_cast<uint8_t*>(low.data) + row * low.pitch;
    reinterpret_cast<__nv_bfloat16*>(out)[rank + at % kRanks] = __float2bfloat16(sum);
  }
}

}  // namespace

void launch_down(const Matrix& low, const Matrix& x, const Matrix& down, cudaStream_t stream) {
  // Blocks share a multiprocessor only if they agree on how its L1 is divided.
  check_cuda(cudaFuncSetAttribute(fp8lora_down, cudaFuncAttributePreferredSharedMemoryCarveout,
                                  cudaSharedmemCarveoutMaxShared),
             "configuring the down-projection");
  // With the weight streaming, a load takes microseconds: each warp should need only one round.
  const unsigned splits = std::min(ceil_div(x.columns, 8 * kWarpVectors * kWarps), kMaxSplits);
  const dim3 grid(low.columns / kRanks, ceil_div(low.rows, kTokens), splits);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {1, 1, splits};
  const cudaLaunchConfig_t config{grid, dim3(32 * kWarps), 0, stream, &cluster, 1};
  check_cuda(cudaLaunchKernelEx(&config, fp8lora_down, low, x, down),
             "launching the down-projection");
}

}  // namespace fp8lora::gemm
