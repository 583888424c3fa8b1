#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kForward, Mode::kFp8Row>(const Params&, cudaStream_t);
}
