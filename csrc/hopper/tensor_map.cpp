#include "tensor_map.h"

namespace fp8lora {
namespace {

// Looked up at run time, so that the extension builds and imports on a machine with no driver.
auto find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault, &found),
             "looking up cuTensorMapEncodeTiled");
  if (!function) throw std::runtime_error("fp8lora: this CUDA driver has no TMA support");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

CUtensorMap tensor_map(const Matrix& matrix, int element_bytes, int box_rows, int box_row_bytes) {
  static const auto encode = find_encoder();
  const cuuint64_t shape[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)};
  const cuuint64_t pitch = matrix.pitch;
  const cuuint32_t box[] = {cuuint32_t(box_row_bytes / element_bytes), cuuint32_t(box_rows)};
  const cuuint32_t element_strides[] = {1, 1};
  CUtensorMap map;
  const CUresult status = encode(
      &map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
      2, matrix.data, shape, &pitch, box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
      box_row_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("fp8lora: TMA refused a " + std::to_string(matrix.rows) + " x " +
                             std::to_string(matrix.columns) + " matrix with driver error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace fp8lora
