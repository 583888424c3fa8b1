#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kForward, Mode::kRow>(const Params&, cudaStream_t);
}
