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

template <bool is_routed>
__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_swiglu_backward(Rows rows, const bf16* dy, const bf16* gate_up, Activation f, bf16* dx,
                            Routed routed) {
  await_inputs();
  const int half = rows.width / 2;
  const bf16* gate = row_of(gate_up, rows.width);
  float weight = 1.f, d_weight = 0.f;
  if constexpr (is_routed) {
    prefetch_vector(gate, rows.width);  // they arrive while the row is looked up
    prefetch_vector(row_of(dy, half), half);
    prefetch_vector(row_of(routed.low, routed.ranks), routed.ranks);
    weight = routed.weights[routed.choices[own_token()]];
    if (rows.column_scale) rows.column_scale += routed.experts[own_token()] * rows.width;
  }
  RowQuantizer<> quantizer(rows);
  for_each_vector<is_routed ? 1 : 2>(  // routed, a second fetch would spill
      half,
      [&](int column) {
        return Inputs{load(gate + column), load(gate + half + column),
                      load(row_of(dy, half) + column)};
      },
      [&](int column, const Inputs& in) {
        if (column >= half) return;
        const auto open = generate<float>([&](int i) { return opening(f, in.gate[i]); });
        if constexpr (is_routed) {
          auto y = [&](int i) { return in.gate[i] * open[i] * in.up[i]; };
          CUTE_UNROLL
          for (int i = 0; i < kVector; ++i) d_weight += in.dy[i] * y(i);
          store(row_of(routed.weighted_y, half) + column,
                generate<bf16>([&](int i) { return weight * y(i); }));
        }
        auto d_y = [&](int i) { return is_routed ? weight * in.dy[i] : in.dy[i]; };
        auto d_gate = [&](int i) { return d_y(i) * in.up[i] * slope(f, in.gate[i], open[i]); };
        auto d_up = [&](int i) { return d_y(i) * in.gate[i] * open[i]; };
        quantizer.write(dx, column, generate<bf16>(d_gate));
        quantizer.write(dx, half + column, generate<bf16>(d_up));
      });
  quantizer.finish();
  if constexpr (is_routed) {
    for (int rank = kVector * threadIdx.x; rank < routed.ranks; rank += kVector * blockDim.x) {
      const Vector<bf16> low = load(row_of(routed.low, routed.ranks) + rank);
      store(row_of(routed.weighted_low, routed.ranks) + rank,
            generate<bf16>([&](int i) { return weight * low[i]; }));
    }
    d_weight = reduce_block<0>(d_weight, Sum());
    if (threadIdx.x == 0) routed.d_weights[routed.choices[own_token()]] = d_weight;
  }
}

}  // namespace

void swiglu(const bf16* gate_up, Activation f, bf16* y, const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_swiglu, rows, stream, gate_up, f, y);
}

void swiglu_backward(const bf16* dy, const bf16* gate_up, Activation f, bf16* dx, const Rows& rows,
                     cudaStream_t stream) {
  launch_rows(fp8lora_swiglu_backward<false>, rows, stream, dy, gate_up, f, dx, Routed{});
}

void routed_swiglu_backward(const bf16* dy, const bf16* gate_up, Activation f, const Routed& routed,
                            bf16* dx, const Rows& rows, cudaStream_t stream) {
  // Experts are narrow, and a block of one warp waits at no barrier.
  launch_warps(fp8lora_swiglu_backward<true>, rows, ceil_div(rows.width, 8 * 32 * kVector), stream,
               dy, gate_up, f, dx, routed);
}

}  // namespace fp8lora
