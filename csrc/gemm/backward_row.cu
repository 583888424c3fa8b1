#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kBackward, Mode::kRow>(const Params&, cudaStream_t);
}
