// The launchers of a delta net's convolution.
#include "../call.h"
#include "params.h"

namespace fp8lora {
namespace {

#define CONVOLUTION Tensor x, Tensor weight, Tensor sources
#define CONVOLUTION_SCHEMA "Tensor x, Tensor weight, Tensor sources"

Convolution convolution_of(const Call& call, CONVOLUTION) {
  STD_TORCH_CHECK(weight.size(1) == Convolution::kTaps, "weight has the wrong number of taps");
  const Matrix input = call.matrix(x, "x");
  return {static_cast<const bf16*>(input.data),     call.contiguous(weight, "weight"),
          call.contiguous<int>(sources, "sources"), input.columns,
          int(input.pitch / sizeof(bf16)),          Call::size(weight, 0)};
}

void convolve_op(CONVOLUTION, OptionalTensor dy, Tensor y) {
  const Call call(x);
  convolve(convolution_of(call, x, weight, sources), call.optional(dy, "dy"), call.matrix(y, "y"),
           call.stream());
}

void convolve_backward_op(CONVOLUTION, Tensor readers, Tensor offsets, Tensor d_sums, Tensor d_rest,
                          Tensor dx, QUANTIZATION) {
  const Call call(x);
  convolve_backward(
      convolution_of(call, x, weight, sources),
      {call.contiguous<int>(readers, "readers"), call.contiguous<int>(offsets, "offsets")},
      call.contiguous(d_sums, "d_sums"), call.contiguous(d_rest, "d_rest"),
      call.contiguous(dx, "dx"), rows_of(call, dx, q, scale, column_scale, amax_bound),
      call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
  m.def("convolve(" CONVOLUTION_SCHEMA ", Tensor? dy, Tensor(a!) y) -> ()");
  m.def("convolve_backward(" CONVOLUTION_SCHEMA
        ", Tensor readers, Tensor offsets, Tensor d_sums, Tensor d_rest, Tensor(a!) "
        "dx, " QUANTIZATION_SCHEMA ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("convolve", TORCH_BOX(&convolve_op));
  m.impl("convolve_backward", TORCH_BOX(&convolve_backward_op));
}

}  // namespace fp8lora
