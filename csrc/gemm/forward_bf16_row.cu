#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kForward, Mode::kBf16Row>(const Params&, cudaStream_t);
}
