#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kBackward, Mode::kFp8Row>(const Params&, cudaStream_t);
}
