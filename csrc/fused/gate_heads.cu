// A mixer's output gate + quantize, and its backward.
#include "gate.cuh"
#include "head_lane.cuh"
#include "params.h"

namespace fp8lora {
namespace {

struct Inputs {
  Vector<bf16> x, gate, dy;
};

class GateLane : public HeadLane {
 public:
  __device__ explicit GateLane(const OutputGate& g) : HeadLane(g.dim), g_(g) {
    const bool has_weight = g.norm.weight && is_real();
    const Vector<bf16> stored = has_weight ? load(g.norm.weight + offset) : Vector<bf16>{};
    weight = generate<float>([&](int i) { return has_weight ? stored[i] + g.norm.offset : 1.f; });
  }

  __device__ __forceinline__ Inputs fetch(int head, const bf16* dy = nullptr) const {
    const int width = g_.heads * dim;
    return {load(row_of(g_.x, width) + column(head)),
            load(g_.gates + own_token() * g_.token_stride + head * g_.head_stride + offset),
            dy ? load(row_of(dy, width) + column(head)) : Vector<bf16>{}};
  }

  __device__ __forceinline__ float inverse_rms(const Vector<bf16>& x) const {
    return g_.norm.weight ? rsqrtf(mean([&](int i) { return x[i] * x[i]; }) + g_.norm.eps) : 1.f;
  }

  __device__ __forceinline__ float factor(float gate) const {
    return sigmoid(gate) * (g_.is_silu ? gate : 1.f);
  }

  __device__ __forceinline__ float factor_slope(float gate) const {
    const float open = sigmoid(gate);
    return g_.is_silu ? slope(Activation{}, gate, open) : open * (1.f - open);
  }

  Vector<float> weight;

 private:
  const OutputGate& g_;
};

__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_gate_heads(Rows rows, OutputGate g, bf16* y) {
  await_inputs();
  const GateLane lane(g);
  RowQuantizer<> quantizer(rows);
  lane.for_each_head<2>(
      g.heads, [&](int head) { return lane.fetch(head); },
      [&](int head, const Inputs& in) {
        const float inverse_rms = lane.inverse_rms(in.x);
        auto result = [&](int i) {
          return in.x[i] * inverse_rms * lane.weight[i] * lane.factor(in.gate[i]);
        };
        quantizer.write(y, lane.column(head), generate<bf16>(result));
      });
  quantizer.finish();
}

__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_gate_heads_backward(Rows rows, OutputGate g, const bf16* dy, bf16* dx, bf16* d_gates) {
  await_inputs();
  const GateLane lane(g);
  lane.for_each_head<2>(
      g.heads, [&](int head) { return lane.fetch(head, dy); },
      [&](int head, const Inputs& in) {
        const float inverse_rms = lane.inverse_rms(in.x);
        const auto d_normed = generate<float>(
            [&](int i) { return in.dy[i] * lane.factor(in.gate[i]) * lane.weight[i]; });
        const float projected = lane.mean([&](int i) { return d_normed[i] * in.x[i]; });
        const float along_x = g.norm.weight ? projected * inverse_rms * inverse_rms : 0.f;
        const int column = lane.column(head);
        if (column >= rows.width) return;
        auto through_norm = [&](int i) { return inverse_rms * (d_normed[i] - in.x[i] * along_x); };
        auto through_gate = [&](int i) {
          return in.dy[i] * in.x[i] * inverse_rms * lane.weight[i] * lane.factor_slope(in.gate[i]);
        };
        store(row_of(dx, rows.width) + column, generate<bf16>(through_norm));
        store(row_of(d_gates, rows.width) + column, generate<bf16>(through_gate));
      });
}

}  // namespace

void gate_heads(const OutputGate& gate, bf16* y, const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_gate_heads, rows, stream, gate, y);
}

void gate_heads_backward(const OutputGate& gate, int tokens, const bf16* dy, bf16* dx,
                         bf16* d_gates, cudaStream_t stream) {
  const Rows rows{tokens, gate.heads * gate.dim};
  launch_rows(fp8lora_gate_heads_backward, rows, stream, gate, dy, dx, d_gates);
}

}  // namespace fp8lora
