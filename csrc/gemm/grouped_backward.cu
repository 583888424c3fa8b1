#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for tiles of 160 and 224 tokens
#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kBackward, Mode::kFp8Row, true>(const Params&, cudaStream_t);
template void launch<Direction::kBackward, Mode::kFp8Block, true>(const Params&, cudaStream_t);
template void launch<Direction::kBackward, Mode::kBf16Block, true>(const Params&, cudaStream_t);
}  // namespace fp8lora::gemm
