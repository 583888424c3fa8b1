#include "launch.cuh"

namespace fp8lora::gemm {
template void launch<Direction::kBackward, Mode::kFp8Block>(const Params&, cudaStream_t);
}
