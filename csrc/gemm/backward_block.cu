#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kBackward, Mode::kBlock>(const Params&, cudaStream_t);
}
