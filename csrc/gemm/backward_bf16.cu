#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kBackward, Mode::kBf16Block>(const Params&, cudaStream_t);
}
