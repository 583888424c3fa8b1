#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kForward, Mode::kBf16Block>(const Params&, cudaStream_t);
}
