#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kForward, Mode::kFp8Block>(const Params&, cudaStream_t);
}
