// The launchers of the dense and the grouped GEMM.
#include "../call.h"
#include "params.h"

namespace fp8lora {
namespace {

using GemmLauncher = void (*)(const gemm::Params&, cudaStream_t);

template <bool grouped>
GemmLauncher gemm_launcher(bool backward, bool fp8, bool row_scaled) {
  using enum gemm::Direction;
  using enum gemm::Mode;
  using gemm::launch;
  if (backward) {
    if (!fp8) return launch<kBackward, kBf16Block, grouped>;
    return row_scaled ? launch<kBackward, kFp8Row, grouped> : launch<kBackward, kFp8Block, grouped>;
  }
  if (!fp8) {
    return row_scaled ? launch<kForward, kBf16Row, grouped> : launch<kForward, kBf16Block, grouped>;
  }
  return row_scaled ? launch<kForward, kFp8Row, grouped> : launch<kForward, kFp8Block, grouped>;
}

gemm::Params gemm_params(const Call& call, const Tensor& out, const Tensor& x,
                         const OptionalTensor& x_scale, const Tensor& scale, int64_t block_rows,
                         int64_t block_columns, const OptionalTensor& low) {
  gemm::Params p;
  p.out = call.matrix(out, "out");
  p.x = x_scale ? call.matrix<uint8_t>(x, "x") : call.matrix(x, "x");
  const int last = scale.dim() - 1;
  p.weight_scales = {call.strided<float>(scale, "scale"), uint32_t(scale.stride(last - 1)),
                     uint32_t(scale.stride(last)), Divisor(block_rows), Divisor(block_columns)};
  if (x_scale) {
    p.x_scales = {call.strided<float>(*x_scale, "x_scale"), uint32_t(x_scale->stride(0)),
                  x_scale->stride(1)};
  }
  if (low) p.low = call.matrix(*low, "low");
  return p;
}

void gemm_op(Tensor out, bool adds_to_out, Tensor x, OptionalTensor x_scale, Tensor qdata,
             Tensor scale, int64_t block_rows, int64_t block_columns, bool backward,
             OptionalTensor bias, OptionalTensor low, OptionalTensor up, OptionalTensor signal,
             int64_t tile_tokens, int64_t multicast, int64_t stages_per_poll, bool is_long) {
  const Call call(out);
  gemm::Params p = gemm_params(call, out, x, x_scale, scale, block_rows, block_columns, low);
  p.weight = call.matrix<uint8_t>(qdata, "qdata");
  if (low) p.up = call.matrix(up.value(), "up");
  p.adds_to_out = adds_to_out;
  p.bias = call.optional(bias, "bias");
  if (low) p.signal = signal_of(call, signal);
  p.tile = {int(tile_tokens), int(multicast), int(stages_per_poll), is_long};
  gemm_launcher<false>(backward, x_scale.has_value(), scale.size(1) == 1)(p, call.stream());
}

void grouped_gemm_op(Tensor out, Tensor x, OptionalTensor x_scale, Tensor qdata, Tensor scale,
                     int64_t block_rows, int64_t block_columns, bool backward, Tensor ends,
                     OptionalTensor low, OptionalTensor up, int64_t tile_tokens,
                     int64_t multicast) {
  const Call call(out);
  gemm::Params p = gemm_params(call, out, x, x_scale, scale, block_rows, block_columns, low);
  const int count = Call::size(ends, 0);
  STD_TORCH_CHECK(count > 0 && ends.is_contiguous(), "ends must be contiguous, and not empty");
  p.experts = {call.strided<int>(ends, "ends"), count, uint32_t(scale.stride(0))};
  p.weight = call.stack<uint8_t>(qdata, "qdata");
  if (low) p.up = call.stack(up.value(), "up");
  p.weight.rows /= count;
  p.up.rows /= count;
  p.tile = {int(tile_tokens), int(multicast), 0};
  gemm_launcher<true>(backward, x_scale.has_value(), scale.size(2) == 1)(p, call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
  m.def(
      "gemm(Tensor(a!) out, bool adds_to_out, Tensor x, Tensor? x_scale, Tensor qdata, "
      "Tensor scale, int block_rows, int block_columns, bool backward, Tensor? bias, Tensor? low, "
      "Tensor? up, Tensor? signal, int tile_tokens, int multicast, int stages_per_poll, "
      "bool is_long) -> ()");
  m.def(
      "grouped_gemm(Tensor(a!) out, Tensor x, Tensor? x_scale, Tensor qdata, Tensor scale, "
      "int block_rows, int block_columns, bool backward, Tensor ends, Tensor? low, Tensor? up, "
      "int tile_tokens, int multicast) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("gemm", TORCH_BOX(&gemm_op));
  m.impl("grouped_gemm", TORCH_BOX(&grouped_gemm_op));
}

}  // namespace fp8lora
