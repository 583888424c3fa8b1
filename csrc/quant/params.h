// What the host hands to the quantizers, and to the fused kernels that end in one.
#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace fp8lora {

using bf16 = __nv_bfloat16;

enum class Dtype { kBf16, kFp16, kFp32 };

// An array of fp32, or else of bf16.
struct Floats {
  void* data;
  bool is_fp32;
};

// x * sigmoid(linear * x + cubic * x^3), which is SiLU, or GELU as it is approximated by tanh.
struct Activation {
  float linear = 1.f, cubic = 0.f;
};

// A contiguous [tokens, width] result, and the FP8 copy that is wanted of it.
struct Rows {
  int tokens, width;
  uint8_t* q;                 // null: no copy
  float* scale;               // [groups][tokens]
  bool is_grouped;            // a scale for every 128 columns, or else one for the row
  const float* column_scale;  // null, or multiplied in before quantizing
  float amax_bound;
};

struct Blocks {
  int rows, columns, block_rows, block_columns;
  uint8_t* q;
  float* scale;
};

void quantize_rows(const void* x, Dtype dtype, const Rows& rows, cudaStream_t stream);
void quantize_blocks(const void* x, Dtype dtype, const Blocks& blocks, cudaStream_t stream);

}  // namespace fp8lora
