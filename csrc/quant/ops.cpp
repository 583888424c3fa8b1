// The launchers of the quantizers.
#include "../call.h"
#include "params.h"

namespace fp8lora {
namespace {

std::pair<const void*, Dtype> any_float(const Tensor& x) {
  STD_TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous CUDA tensor");
  if (x.scalar_type() == ScalarType::BFloat16) return {x.data_ptr(), Dtype::kBf16};
  if (x.scalar_type() == ScalarType::Half) return {x.data_ptr(), Dtype::kFp16};
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float, "x has the wrong dtype");
  return {x.data_ptr(), Dtype::kFp32};
}

void quantize_rows_op(Tensor x, QUANTIZATION) {
  const Call call(x);
  const auto [data, dtype] = any_float(x);
  quantize_rows(data, dtype, rows_of(call, x, q, scale, column_scale, amax_bound), call.stream());
}

void quantize_blocks_op(Tensor x, Tensor q, Tensor scale, int64_t block_rows,
                        int64_t block_columns) {
  const Call call(x);
  const auto [data, dtype] = any_float(x);
  const Blocks blocks{Call::size(x, 0),
                      Call::size(x, 1),
                      int(block_rows),
                      int(block_columns),
                      call.contiguous<uint8_t>(q, "q"),
                      call.contiguous<float>(scale, "scale")};
  quantize_blocks(data, dtype, blocks, call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
  m.def("quantize_rows(Tensor x, " QUANTIZATION_SCHEMA ") -> ()");
  m.def(
      "quantize_blocks(Tensor x, Tensor(a!) q, Tensor(b!) scale, int block_rows, "
      "int block_columns) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("quantize_rows", TORCH_BOX(&quantize_rows_op));
  m.impl("quantize_blocks", TORCH_BOX(&quantize_blocks_op));
}

}  // namespace fp8lora
