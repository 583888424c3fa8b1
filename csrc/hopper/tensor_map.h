#pragma once

#include <cuda.h>

#include "../common.h"

namespace fp8lora {

// Describes `matrix` to TMA, in swizzled boxes whose rows are 64 or 128 bytes long.
CUtensorMap tensor_map(const Matrix& matrix, int element_bytes, int box_rows, int box_row_bytes);

}  // namespace fp8lora
