// The one launcher. Each .cu file beside this one instantiates it for a direction and a mode.
#pragma once

#include "../hopper/tensor_map.h"
#include "kernel.cuh"

namespace fp8lora::gemm {

template <class C>
TensorMaps tensor_maps(const Params& p) {
  const int own_tokens = C::kTokens / p.tile.multicast;
  TensorMaps maps{};
  maps.weight =
      tensor_map(p.weight, 1, C::kBackward ? C::kDepth : kTileFeatures, C::kWeightRowBytes);
  maps.x = tensor_map(p.x, sizeof(typename C::Element), own_tokens, kRowBytes);
  if (p.low.data) {
    maps.up = tensor_map(p.up, 2, kTileFeatures, kRowBytes);
    maps.low = tensor_map(p.low, 2, own_tokens, kRowBytes);
  }
  if (C::kPersistent) maps.out = tensor_map(p.out, 2, C::kStagedTokens, kRowBytes);
  return maps;
}

template <class C>
void launch_config(Params p, cudaStream_t stream) {
  constexpr int kSharedBytes = sizeof(SharedStorage<C>);
  static_assert((C::kSharesMemory ? 2 : 1) * (kSharedBytes + 1024) <= 228 * 1024);
  // This also binds the device's context to the thread, which encoding a tensor map needs.
  check_cuda(cudaFuncSetAttribute(fp8lora_gemm<C>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  kSharedBytes),
             "reserving the GEMM's shared memory");

  const unsigned width = p.tile.multicast;
  const unsigned columns = ceil_div(p.out.columns, kTileFeatures * width) * width;
  const unsigned token_tiles = ceil_div(p.out.rows, C::kTokens);
  const unsigned splits =  // every split needs a stage to work on
      C::kPersistent ? 1 : std::min(p.tile.splits, ceil_div(p.x.columns, C::kDepth));
  const dim3 grid = C::kPersistent
                        ? dim3(std::min(columns * token_tiles, multiprocessors() / width * width))
                        : dim3(columns, splits, token_tiles);
  p.walk = {columns / width * token_tiles, token_tiles / C::kBandHeight,
            Divisor(columns / width * C::kBandHeight),
            Divisor(std::max(1u, token_tiles % C::kBandHeight))};

  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {width, splits, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = p.low_is_in_flight;
  const cudaLaunchConfig_t config{grid, dim3(kThreads), kSharedBytes, stream, attributes, 2};
  check_cuda(cudaLaunchKernelEx(&config, fp8lora_gemm<C>, p, tensor_maps<C>(p)),
             "launching the GEMM");
}

template <Direction direction, Mode mode>
void launch(const Params& p, cudaStream_t stream) {
  using Small = Config<direction, mode, 128, true>;
  using Large =
      std::conditional_t<Small::kTokensAreRows, Small, Config<direction, mode, 256, true>>;
  using Decode = Config<direction, mode, 64, false>;
  // Converting weights keeps a block busy, so two on one multiprocessor are slow while others idle.
  using LoneDecode = Config<direction, mode, 64, false, !Decode::kFp8>;

  const auto [tokens, splits, multicast] = p.tile;
  if ((multicast == 1 || multicast == 2) && splits >= 0 && splits * multicast <= kMaxCluster) {
    if (splits == 0) {
      if (tokens == 128) return launch_config<Small>(p, stream);
      if (tokens == 256) return launch_config<Large>(p, stream);
    } else if (tokens == 64) {
      const int blocks = ceil_div(p.out.columns, kTileFeatures) * splits * ceil_div(p.out.rows, 64);
      if (blocks <= multiprocessors()) return launch_config<LoneDecode>(p, stream);
      return launch_config<Decode>(p, stream);
    } else {
      if (tokens == 16) return launch_config<Config<direction, mode, 16, false>>(p, stream);
      if (tokens == 128) return launch_config<Config<direction, mode, 128, false>>(p, stream);
    }
  }
  throw std::invalid_argument("fp8lora: no GEMM kernel has this tile");
}

}  // namespace fp8lora::gemm
