#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace fp8lora {

struct Matrix {
  void* data = nullptr;
  int rows = 0, columns = 0;
  int64_t pitch = 0;  // bytes from one row to the next
};

// Eight elements of a bf16 matrix, from a column that is a multiple of 8.
__host__ __device__ inline uint4* vector_at(const Matrix& matrix, int row, int column) {
  return reinterpret_cast<uint4*>(static_cast<uint8_t*>(matrix.data) + row * matrix.pitch +
                                  2 * column);
}

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Division by a constant as a multiplication, exact for dividends below 2^31.
struct Divisor {
  uint32_t value = 1, shift = 0, factor = 1;

  Divisor() = default;
  explicit Divisor(uint32_t divisor) : value(divisor) {
    while (1u << shift < divisor) ++shift;
    factor = (uint64_t((1u << shift) - divisor) << 32) / divisor + 1;
  }
};

#ifdef __CUDACC__
__device__ __forceinline__ uint32_t operator/(uint32_t dividend, const Divisor& d) {
  return (__umulhi(dividend, d.factor) + dividend) >> d.shift;
}
#endif

inline void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("fp8lora: ") + what + ": " + cudaGetErrorString(status));
  }
}

inline int multiprocessors() {
  int device, count;
  check_cuda(cudaGetDevice(&device), "finding the device");
  check_cuda(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device),
             "counting multiprocessors");
  return count;
}

}  // namespace fp8lora
