#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>
#include <string>

namespace fp8lora {

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("fp8lora: ") + what + ": " + cudaGetErrorString(status));
  }
}

}  // namespace fp8lora
