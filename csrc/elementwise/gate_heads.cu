// A mixer's output gate + quantize, and its backward.
#include "gate.cuh"
#include "head_lane.cuh"
#include "params.h"

namespace fp8lora {
namespace {

struct Inputs {
  Vector<bf16> x, gate, dy;
};

template <int lanes>
class GateLane : public HeadLane<lanes> {
 public:
  __device__ explicit GateLane(const OutputGate& g) : HeadLane<lanes>{g.dim}, g_(g) {
    const bool has_weight = g.norm.weight && this->is_real();
    const Vector<bf16> stored = has_weight ? load(g.norm.weight + this->offset) : Vector<bf16>{};
    weight = generate<float>([&](int i) { return has_weight ? stored[i] + g.norm.offset : 1.f; });
  }

  // Calls `use(column, inputs)`, as `for_each_vector` does.
  template <class Use>
  __device__ __forceinline__ void for_each_head(const bf16* dy, Use&& use) const {
    constexpr int kPadded = lanes * kVector;
    const int width = g_.heads * g_.dim;
    const bf16* gates = g_.gates + own_token() * g_.token_stride + this->offset;
    auto fetch = [&](int place) {
      const int head = place / kPadded, column = this->column(head);
      if (!this->is_real()) return Inputs{};
      return Inputs{load(row_of(g_.x, width) + column), load(gates + head * g_.head_stride),
                    dy ? load(row_of(dy, width) + column) : Vector<bf16>{}};
    };
    for_each_vector<2>(g_.heads * kPadded, fetch, [&](int place, const Inputs& in) {
      use(this->column(place / kPadded), in);
    });
  }

  __device__ __forceinline__ float inverse_rms(const Vector<bf16>& x) const {
    return g_.norm.weight ? rsqrtf(this->head_mean(dot(x, x)) + g_.norm.eps) : 1.f;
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

template <int lanes>
__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_gate_heads(Rows rows, OutputGate g, bf16* y) {
  await_inputs();
  const GateLane<lanes> lane(g);
  RowQuantizer<> quantizer(rows);
  lane.for_each_head(nullptr, [&](int column, const Inputs& in) {
    const float inverse_rms = lane.inverse_rms(in.x);
    auto result = [&](int i) {
      return in.x[i] * inverse_rms * lane.weight[i] * lane.factor(in.gate[i]);
    };
    quantizer.write(y, column, generate<bf16>(result));
  });
  quantizer.finish();
}

template <int lanes>
__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_gate_heads_backward(Rows rows, OutputGate g, const bf16* dy, bf16* dx, bf16* d_gates) {
  await_inputs();
  const GateLane<lanes> lane(g);
  lane.for_each_head(dy, [&](int column, const Inputs& in) {
    const float inverse_rms = lane.inverse_rms(in.x);
    const auto d_normed =
        generate<float>([&](int i) { return in.dy[i] * lane.factor(in.gate[i]) * lane.weight[i]; });
    const float projected = lane.head_mean(dot(d_normed, in.x));
    const float along_x = g.norm.weight ? projected * inverse_rms * inverse_rms : 0.f;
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
  with_lanes(gate.dim,
             [&](auto lanes) { launch_rows(fp8lora_gate_heads<lanes>, rows, stream, gate, y); });
}

void gate_heads_backward(const OutputGate& gate, int tokens, const bf16* dy, bf16* dx,
                         bf16* d_gates, cudaStream_t stream) {
  const Rows rows{tokens, gate.heads * gate.dim};
  with_lanes(gate.dim, [&](auto lanes) {
    launch_rows(fp8lora_gate_heads_backward<lanes>, rows, stream, gate, dy, dx, d_gates);
  });
}

}  // namespace fp8lora
