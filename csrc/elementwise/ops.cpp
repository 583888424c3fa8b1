// The launchers of the elementwise stages, log-probs and sampling.
#include "../call.h"
#include "params.h"

namespace fp8lora {
namespace {

void rms_norm_op(Tensor x, OptionalTensor residual, Tensor weight, double eps, double offset,
                 OptionalTensor total, Tensor y, QUANTIZATION) {
  const Call call(x);
  rms_norm(call.contiguous(x, "x"), call.optional(residual, "residual"),
           {call.contiguous(weight, "weight"), float(eps), float(offset)},
           call.optional(total, "total"), call.contiguous(y, "y"),
           rows_of(call, y, q, scale, column_scale, amax_bound), call.stream());
}

void rms_norm_backward_op(Tensor dy, Tensor x, OptionalTensor d_total, Tensor weight, double eps,
                          double offset, Tensor dx, QUANTIZATION) {
  const Call call(dy);
  rms_norm_backward(
      call.contiguous(dy, "dy"), call.contiguous(x, "x"), call.optional(d_total, "d_total"),
      {call.contiguous(weight, "weight"), float(eps), float(offset)}, call.contiguous(dx, "dx"),
      rows_of(call, dx, q, scale, column_scale, amax_bound), call.stream());
}

void swiglu_op(Tensor gate_up, ACTIVATION, Tensor y, QUANTIZATION) {
  const Call call(gate_up);
  swiglu(call.contiguous(gate_up, "gate_up"), {float(linear), float(cubic)},
         call.contiguous(y, "y"), rows_of(call, y, q, scale, column_scale, amax_bound),
         call.stream());
}

void swiglu_backward_op(Tensor dy, Tensor gate_up, ACTIVATION, Tensor dx, QUANTIZATION) {
  const Call call(dy);
  swiglu_backward(call.contiguous(dy, "dy"), call.contiguous(gate_up, "gate_up"),
                  {float(linear), float(cubic)}, call.contiguous(dx, "dx"),
                  rows_of(call, dx, q, scale, column_scale, amax_bound), call.stream());
}

void routed_swiglu_backward_op(Tensor dy, Tensor gate_up, ACTIVATION, Tensor choices,
                               Tensor experts, Tensor weights, OptionalTensor low, Tensor d_weights,
                               Tensor weighted_y, OptionalTensor weighted_low, Tensor dx,
                               QUANTIZATION) {
  const Call call(dy);
  const Routed routed{
      call.contiguous<int64_t>(choices, "choices"), call.contiguous<int64_t>(experts, "experts"),
      call.contiguous<float>(weights, "weights"),   call.contiguous<float>(d_weights, "d_weights"),
      call.contiguous(weighted_y, "weighted_y"),    call.optional(low, "low"),
      call.optional(weighted_low, "weighted_low"),  low ? Call::size(weighted_low.value(), 1) : 0};
  routed_swiglu_backward(call.contiguous(dy, "dy"), call.contiguous(gate_up, "gate_up"),
                         {float(linear), float(cubic)}, routed, call.contiguous(dx, "dx"),
                         rows_of(call, dx, q, scale, column_scale, amax_bound), call.stream());
}

#define ROTARY                                                                          \
  Tensor qkv, OptionalTensor q_weight, OptionalTensor k_weight, Tensor cos, Tensor sin, \
      double eps, double weight_offset, OptionalTensor query_scale, bool has_gates
#define ROTARY_NAMES qkv, q_weight, k_weight, cos, sin, eps, weight_offset, query_scale, has_gates
#define ROTARY_SCHEMA                                                                   \
  "Tensor qkv, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, float eps, " \
  "float weight_offset, Tensor? query_scale, bool has_gates"

Rotary rotary_of(const Call& call, const Tensor& q, const Tensor& k, ROTARY) {
  return {call.contiguous(qkv, "qkv"),
          call.optional(q_weight, "q_weight"),
          call.optional(k_weight, "k_weight"),
          call.contiguous(cos, "cos"),
          call.contiguous(sin, "sin"),
          call.optional(query_scale, "query_scale"),
          Call::size(cos, 0) * Call::size(cos, 1),
          Call::size(q, 2),
          Call::size(k, 2),
          Call::size(qkv, 3),
          Call::size(cos, 2),
          float(eps),
          float(weight_offset),
          q_weight && q_weight->size(0) > qkv.size(3),
          has_gates};
}

void norm_rotary_op(ROTARY, Tensor q, Tensor k) {
  const Call call(qkv);
  norm_rotary(rotary_of(call, q, k, ROTARY_NAMES), Call::size(qkv, 0) * Call::size(qkv, 1),
              call.contiguous(q, "q"), call.contiguous(k, "k"), {}, call.stream());
}

void norm_rotary_to_cache_op(ROTARY, Tensor q, Tensor keys, Tensor values, Tensor slots) {
  const Call call(qkv);
  const int tokens = Call::size(qkv, 0) * Call::size(qkv, 1);
  STD_TORCH_CHECK(slots.numel() >= tokens, "slots must hold one value for each token");
  const Cache cache{call.strided<bf16>(keys, "keys"),
                    call.strided<bf16>(values, "values"),
                    call.strided<int64_t>(slots, "slots"),
                    Call::size(keys, 1),
                    Call::size(keys, 3),
                    keys.stride(0),
                    keys.stride(1),
                    keys.stride(2)};
  norm_rotary(rotary_of(call, q, keys, ROTARY_NAMES), tokens, call.contiguous(q, "q"), nullptr,
              cache, call.stream());
}

void norm_rotary_backward_op(Tensor dq, Tensor dk, Tensor dv, OptionalTensor d_gates, ROTARY,
                             Tensor dx, QUANTIZATION) {
  const Call call(qkv);
  auto heads = [&](const Tensor& t, const char* name) {
    return Heads{call.strided<bf16>(t, name), t.stride(0), t.stride(1), t.stride(2)};
  };
  const HeadGradients gradients{{heads(dq, "dq"), heads(dk, "dk"), heads(dv, "dv"),
                                 has_gates ? heads(d_gates.value(), "d_gates") : Heads{}},
                                Call::size(qkv, 1)};
  norm_rotary_backward(rotary_of(call, dq, dk, ROTARY_NAMES), gradients, call.contiguous(dx, "dx"),
                       rows_of(call, dx, q, scale, column_scale, amax_bound), call.stream());
}

#define OUTPUT_GATE Tensor x, Tensor gates, OptionalTensor weight, double eps, bool is_silu
#define OUTPUT_GATE_SCHEMA "Tensor x, Tensor gates, Tensor? weight, float eps, bool is_silu"

OutputGate output_gate_of(const Call& call, OUTPUT_GATE) {
  return {call.contiguous(x, "x"),
          call.strided<bf16>(gates, "gates"),
          gates.stride(0),
          gates.stride(1),
          Call::size(gates, 1),
          Call::size(gates, 2),
          {call.optional(weight, "weight"), float(eps)},
          is_silu};
}

void gate_heads_op(OUTPUT_GATE, Tensor y, QUANTIZATION) {
  const Call call(x);
  gate_heads(output_gate_of(call, x, gates, weight, eps, is_silu), call.contiguous(y, "y"),
             rows_of(call, y, q, scale, column_scale, amax_bound), call.stream());
}

void gate_heads_backward_op(Tensor dy, OUTPUT_GATE, Tensor dx, Tensor d_gates) {
  const Call call(x);
  gate_heads_backward(output_gate_of(call, x, gates, weight, eps, is_silu), Call::size(x, 0),
                      call.contiguous(dy, "dy"), call.contiguous(dx, "dx"),
                      call.contiguous(d_gates, "d_gates"), call.stream());
}

Streams streams_of(const Tensor& wide, int64_t count) {
  STD_TORCH_CHECK(count > 0 && wide.size(1) % (8 * count) == 0,
                  "each stream's width must be a multiple of 8");
  return {int(count), Call::size(wide, 1) / int(count)};
}

Rows plain_rows(const Call& call, const Tensor& result) {
  return rows_of(call, result, std::nullopt, std::nullopt, std::nullopt, 0);
}

void norm_streams_op(Tensor x, int64_t count, Tensor weight, double eps, double offset, Tensor y,
                     QUANTIZATION) {
  const Call call(x);
  norm_streams(streams_of(x, count), call.contiguous(x, "x"),
               {call.contiguous(weight, "weight"), float(eps), float(offset)},
               call.contiguous(y, "y"), rows_of(call, y, q, scale, column_scale, amax_bound),
               call.stream());
}

void norm_streams_backward_op(Tensor dy, Tensor d_mixed, Tensor gates, Tensor x, Tensor d_total,
                              int64_t count, Tensor weight, double eps, double offset, Tensor dx) {
  const Call call(x);
  norm_streams_backward(streams_of(x, count), call.contiguous(dy, "dy"),
                        call.contiguous(d_mixed, "d_mixed"), call.contiguous(gates, "gates"),
                        call.contiguous(x, "x"), call.contiguous(d_total, "d_total"),
                        {call.contiguous(weight, "weight"), float(eps), float(offset)},
                        call.contiguous(dx, "dx"), plain_rows(call, dx), call.stream());
}

void mix_streams_op(Tensor gates, Tensor normed, int64_t count, Tensor y) {
  const Call call(gates);
  mix_streams(streams_of(gates, count), call.contiguous(gates, "gates"),
              call.contiguous(normed, "normed"), call.contiguous(y, "y"), plain_rows(call, y),
              call.stream());
}

void mix_streams_backward_op(Tensor dy, Tensor gates, Tensor normed, int64_t count, Tensor d_gates,
                             QUANTIZATION) {
  const Call call(gates);
  mix_streams_backward(streams_of(gates, count), call.contiguous(dy, "dy"),
                       call.contiguous(gates, "gates"), call.contiguous(normed, "normed"),
                       call.contiguous(d_gates, "d_gates"),
                       rows_of(call, d_gates, q, scale, column_scale, amax_bound), call.stream());
}

void inject_op(Tensor x, Tensor update, Tensor logits, int64_t count, Tensor y) {
  const Call call(x);
  inject(streams_of(x, count), call.contiguous(x, "x"), call.contiguous(update, "update"),
         call.contiguous(logits, "logits"), call.contiguous(y, "y"), plain_rows(call, y),
         call.stream());
}

void inject_backward_op(Tensor dy, Tensor update, Tensor logits, int64_t count, Tensor d_update,
                        Tensor d_logits) {
  const Call call(dy);
  inject_backward(streams_of(dy, count), call.contiguous(dy, "dy"),
                  call.contiguous(update, "update"), call.contiguous(logits, "logits"),
                  call.contiguous(d_update, "d_update"), call.contiguous(d_logits, "d_logits"),
                  plain_rows(call, d_update), call.stream());
}

void logprobs_op(Tensor logits, Tensor targets, double temperature, double cap, Tensor chosen,
                 Tensor entropy, OptionalTensor gradient) {
  const Call call(logits);
  logprobs(call.matrix(logits, "logits"), call.contiguous<int64_t>(targets, "targets"), temperature,
           cap, call.contiguous<float>(chosen, "chosen"),
           call.contiguous<float>(entropy, "entropy"),
           gradient ? call.matrix(*gradient, "gradient") : Matrix{}, call.stream());
}

void draw_op(Tensor logits, Tensor seeds, Tensor positions, double temperature, double cap,
             Tensor tokens, Tensor chosen) {
  const Call call(logits);
  draw(call.matrix(logits, "logits"), call.contiguous<int64_t>(seeds, "seeds"),
       call.contiguous<int64_t>(positions, "positions"), temperature, cap,
       call.contiguous<int64_t>(tokens, "tokens"), call.contiguous<float>(chosen, "chosen"),
       call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
  m.def(
      "rms_norm(Tensor x, Tensor? residual, Tensor weight, float eps, float offset, "
      "Tensor(a!)? total, Tensor(b!) y, " QUANTIZATION_SCHEMA ") -> ()");
  m.def(
      "rms_norm_backward(Tensor dy, Tensor x, Tensor? d_total, Tensor weight, float eps, "
      "float offset, Tensor(a!) dx, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("swiglu(Tensor gate_up, " ACTIVATION_SCHEMA ", Tensor(a!) y, " QUANTIZATION_SCHEMA
        ") -> ()");
  m.def("swiglu_backward(Tensor dy, Tensor gate_up, " ACTIVATION_SCHEMA
        ", Tensor(a!) dx, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("routed_swiglu_backward(Tensor dy, Tensor gate_up, " ACTIVATION_SCHEMA
        ", Tensor choices, Tensor experts, Tensor weights, Tensor? low, Tensor(a!) d_weights, "
        "Tensor(b!) weighted_y, Tensor(d!)? weighted_low, Tensor(c!) dx, " QUANTIZATION_SCHEMA
        ") -> ()");
  m.def("norm_rotary(" ROTARY_SCHEMA ", Tensor(a!) q, Tensor(b!) k) -> ()");
  m.def("norm_rotary_to_cache(" ROTARY_SCHEMA
        ", Tensor(a!) q, Tensor(b!) keys, Tensor(b!) values, Tensor slots) -> ()");
  m.def("norm_rotary_backward(Tensor dq, Tensor dk, Tensor dv, Tensor? d_gates, " ROTARY_SCHEMA
        ", Tensor(a!) dx, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("gate_heads(" OUTPUT_GATE_SCHEMA ", Tensor(a!) y, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("gate_heads_backward(Tensor dy, " OUTPUT_GATE_SCHEMA
        ", Tensor(a!) dx, Tensor(b!) d_gates) -> ()");
  m.def(
      "norm_streams(Tensor x, int count, Tensor weight, float eps, float offset, "
      "Tensor(a!) y, " QUANTIZATION_SCHEMA ") -> ()");
  m.def(
      "norm_streams_backward(Tensor dy, Tensor d_mixed, Tensor gates, Tensor x, Tensor d_total, "
      "int count, Tensor weight, float eps, float offset, Tensor(a!) dx) -> ()");
  m.def("mix_streams(Tensor gates, Tensor normed, int count, Tensor(a!) y) -> ()");
  m.def(
      "mix_streams_backward(Tensor dy, Tensor gates, Tensor normed, int count, "
      "Tensor(a!) d_gates, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("inject(Tensor x, Tensor update, Tensor logits, int count, Tensor(a!) y) -> ()");
  m.def(
      "inject_backward(Tensor dy, Tensor update, Tensor logits, int count, Tensor(a!) d_update, "
      "Tensor(b!) d_logits) -> ()");
  m.def(
      "logprobs(Tensor logits, Tensor targets, float temperature, float cap, Tensor(a!) chosen, "
      "Tensor(b!) entropy, Tensor(c!)? gradient) -> ()");
  m.def(
      "draw(Tensor logits, Tensor seeds, Tensor positions, float temperature, float cap, "
      "Tensor(a!) tokens, Tensor(b!) chosen) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("rms_norm", TORCH_BOX(&rms_norm_op));
  m.impl("rms_norm_backward", TORCH_BOX(&rms_norm_backward_op));
  m.impl("swiglu", TORCH_BOX(&swiglu_op));
  m.impl("swiglu_backward", TORCH_BOX(&swiglu_backward_op));
  m.impl("routed_swiglu_backward", TORCH_BOX(&routed_swiglu_backward_op));
  m.impl("norm_rotary", TORCH_BOX(&norm_rotary_op));
  m.impl("norm_rotary_to_cache", TORCH_BOX(&norm_rotary_to_cache_op));
  m.impl("norm_rotary_backward", TORCH_BOX(&norm_rotary_backward_op));
  m.impl("gate_heads", TORCH_BOX(&gate_heads_op));
  m.impl("gate_heads_backward", TORCH_BOX(&gate_heads_backward_op));
  m.impl("norm_streams", TORCH_BOX(&norm_streams_op));
  m.impl("norm_streams_backward", TORCH_BOX(&norm_streams_backward_op));
  m.impl("mix_streams", TORCH_BOX(&mix_streams_op));
  m.impl("mix_streams_backward", TORCH_BOX(&mix_streams_backward_op));
  m.impl("inject", TORCH_BOX(&inject_op));
  m.impl("inject_backward", TORCH_BOX(&inject_backward_op));
  m.impl("logprobs", TORCH_BOX(&logprobs_op));
  m.impl("draw", TORCH_BOX(&draw_op));
}

}  // namespace fp8lora
