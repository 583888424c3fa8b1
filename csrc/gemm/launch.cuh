// The one launcher. The .cu files beside this one instantiate it.
#pragma once

#include "../hopper/tensor_map.h"
#include "kernel.cuh"

namespace fp8lora::gemm {

template <class C>
TensorMaps tensor_maps(const Params& p) {
  const int own_tokens = (C::kEvensOut ? p.walk.tokens : C::kBoxTokens) / p.tile.multicast;
  auto stacked = [&](Matrix first) {
    first.rows *= p.experts.count;
    return first;
  };
  TensorMaps maps{};
  maps.weight =
      tensor_map(stacked(p.weight), 1, C::kBackward ? C::kDepth : C::kFeatures, C::kWeightRowBytes);
  maps.x = tensor_map(p.x, sizeof(typename C::Element), own_tokens, kRowBytes);
  if (p.low.data) {
    maps.up = tensor_map(stacked(p.up), 2, C::kFeatures, kRowBytes);
    maps.low = tensor_map(p.low, 2, own_tokens, kRowBytes);
  }
  maps.out = tensor_map(p.out, 2, C::kEvensOut ? p.walk.tokens : C::kStoredTokens, kRowBytes);
  maps.adds_to_out = p.adds_to_out;
  return maps;
}

template <class C>
void launch_config(Params p, cudaStream_t stream) {
  constexpr int kSharedBytes = sizeof(SharedStorage<C>);
  reserve_shared_memory(fp8lora_gemm<C>, kSharedBytes);
  const unsigned width = p.tile.multicast;
  const unsigned columns = ceil_div(p.out.columns, C::kFeatures * width) * width;
  // At most, if grouped: each expert's tokens start a tile.
  const unsigned token_tiles = ceil_div(p.out.rows, C::kTokens) + p.experts.count - 1;
  p.experts.pieces_across = Divisor(columns / width);
  p.walk = {columns / width * token_tiles, token_tiles / C::kBandHeight,
            Divisor(columns / width * C::kBandHeight),
            Divisor(std::max(1u, token_tiles % C::kBandHeight)),
            C::kEvensOut && width == 1 ? ceil_div(p.out.rows, token_tiles) : C::kTokens};
  const Grid grid{dim3(std::min(columns * token_tiles, multiprocessors() / width * width)),
                  C::kThreads, kSharedBytes, dim3(width), C::kNarrow};
  launch_early("launching the GEMM", fp8lora_gemm<C>, grid, stream, p, tensor_maps<C>(p));
}

template <Direction direction, Mode mode, bool grouped>
void launch(const Params& p, cudaStream_t stream) {
  using Small = Config<direction, mode, 128, grouped>;
  using Large =
      std::conditional_t<Small::kTokensAreRows, Small, Config<direction, mode, 256, grouped>>;
  const int tokens = p.tile.multicast == 1 || p.tile.multicast == 2 ? p.tile.tokens : 0;
  if (p.tile.is_long) {
    if constexpr (direction == Direction::kForward && mode == Mode::kFp8Row && !grouped) {
      if (tokens == 96) return launch_config<LongConfig<96>>(p, stream);
      if (tokens == 128) return launch_config<LongConfig<128>>(p, stream);
      if (tokens == 192) return launch_config<LongConfig<192>>(p, stream);
    }
  } else {
    if constexpr (direction == Direction::kForward) {
      if (tokens == 16) return launch_config<Config<direction, mode, 16, grouped>>(p, stream);
      if (tokens == 32) return launch_config<Config<direction, mode, 32, grouped>>(p, stream);
      if (tokens == 64) return launch_config<Config<direction, mode, 64, grouped>>(p, stream);
    }
    if (tokens == 128) return launch_config<Small>(p, stream);
    if (tokens == 256) return launch_config<Large>(p, stream);
  }
  throw std::invalid_argument("fp8lora: no GEMM kernel has this tile");
}

}  // namespace fp8lora::gemm
