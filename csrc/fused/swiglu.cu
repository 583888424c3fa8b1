// SwiGLU, or its twin with GELU, + quantize, and its backward.
#include "../quant/row_kernel.cuh"
#include "gate.cuh"
#include "params.h"

namespace fp8lora {
namespace {

struct Inputs {
  Vector<bf16> gate, up, dy;
};

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_swiglu(Rows rows, const bf16* gate_up, Activation f, bf16* y) {
  await_inputs();
  const bf16* gate = row_of(gate_up, 2 * rows.width);
  RowQuantizer<> quantizer(rows);
  for_each_vector<3>(
      rows.width,
      [&](int column) { return Inputs{load(gate + column), load(gate + rows.width + column)}; },
      [&](int column, const Inputs& in) {
        auto activated = [&](int i) { return gated(f, in.gate[i], in.up[i]); };
        quantizer.write(y, column, generate<bf16>(activated));
      });
  quantizer.finish();
}

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_swiglu_backward(Rows rows, const bf16* dy, const bf16* gate_up, Activation f,
                            bf16* dx) {
  await_inputs();
  const int half = rows.width / 2;
  const bf16* gate = row_of(gate_up, rows.width);
  RowQuantizer<> quantizer(rows);
  for_each_vector<2>(
      half,
      [&](int column) {
        return Inputs{load(gate + column), load(gate + half + column),
                      load(row_of(dy, half) + column)};
      },
      [&](int column, const Inputs& in) {
        if (column >= half) return;
        const auto open = generate<float>([&](int i) { return opening(f, in.gate[i]); });
        auto d_gate = [&](int i) { return in.dy[i] * in.up[i] * slope(f, in.gate[i], open[i]); };
        auto d_up = [&](int i) { return in.dy[i] * in.gate[i] * open[i]; };
        quantizer.write(dx, column, generate<bf16>(d_gate));
        quantizer.write(dx, half + column, generate<bf16>(d_up));
      });
  quantizer.finish();
}

}  // namespace

void swiglu(const bf16* gate_up, Activation f, bf16* y, const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_swiglu, rows, stream, gate_up, f, y);
}

void swiglu_backward(const bf16* dy, const bf16* gate_up, Activation f, bf16* dx, const Rows& rows,
                     cudaStream_t stream) {
  launch_rows(fp8lora_swiglu_backward, rows, stream, dy, gate_up, f, dx);
}

}  // namespace fp8lora
