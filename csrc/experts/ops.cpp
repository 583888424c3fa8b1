// The launchers of routing.
#include "../call.h"
#include "params.h"

namespace fp8lora {
namespace {

#define CHOICE Tensor logits, bool is_normalized, Tensor chosen, Tensor weights

Choice choice_of(const Call& call, CHOICE) {
  STD_TORCH_CHECK(logits.stride(1) == 1, "logits must be row-major");
  return {Call::size(logits, 0),
          Call::size(logits, 1),
          Call::size(chosen, 1),
          logits.stride(0),
          is_normalized,
          call.contiguous<int64_t>(chosen, "chosen"),
          call.contiguous<float>(weights, "weights")};
}

void choose_op(CHOICE) {
  const Call call(logits);
  choose(fp32_or_bf16(call, logits, "logits"),
         choice_of(call, logits, is_normalized, chosen, weights), call.stream());
}

void choose_backward_op(Tensor d_weights, CHOICE, Tensor d_logits) {
  const Call call(logits);
  choose_backward(fp32_or_bf16(call, logits, "logits"),
                  choice_of(call, logits, is_normalized, chosen, weights),
                  call.contiguous<float>(d_weights, "d_weights"),
                  call.contiguous<float>(d_logits, "d_logits"), call.stream());
}

void sort_choices_op(Tensor chosen, Tensor choices, Tensor tokens, Tensor experts, Tensor places,
                     Tensor ends) {
  const Call call(chosen);
  sort_choices(
      {call.contiguous<int64_t>(chosen, "chosen"), Call::size(choices, 0), Divisor(chosen.size(1)),
       call.contiguous<int64_t>(choices, "choices"), call.contiguous<int64_t>(tokens, "tokens"),
       call.contiguous<int64_t>(experts, "experts"), call.contiguous<int64_t>(places, "places"),
       call.contiguous<int>(ends, "ends")},
      Call::size(ends, 0), call.stream());
}

void spread_op(Tensor x, OptionalTensor x_scale, Tensor places, Tensor y, OptionalTensor y_scale) {
  const Call call(x);
  auto vectors = [&](const Tensor& rows, const char* name) {
    void* data = x_scale ? call.contiguous<uint8_t>(rows, name)
                         : static_cast<void*>(call.contiguous(rows, name));
    return static_cast<uint4*>(data);
  };
  spread(
      {call.contiguous<int64_t>(places, "places"), vectors(x, "x"), vectors(y, "y"),
       x_scale ? call.strided<float>(*x_scale, "x_scale") : nullptr,
       x_scale ? call.strided<float>(y_scale.value(), "y_scale") : nullptr, Call::size(places, 1),
       Call::size(x, 1) / (x_scale ? 16 : 8), x_scale ? Call::size(*x_scale, 1) : 0},
      Call::size(x, 0), call.stream());
}

void gather_op(Tensor x, Tensor tokens, Tensor ends, QUANTIZATION) {
  const Call call(x);
  gather(call.contiguous(x, "x"),
         {call.contiguous<int64_t>(tokens, "tokens"), call.contiguous<int>(ends, "ends"),
          Call::size(ends, 0)},
         rows_of(call, q.value(), q, scale, column_scale, amax_bound), call.stream());
}

void combine_op(Tensor x, Tensor places, OptionalTensor weights, bool adds_to_out, Tensor y) {
  const Call call(x);
  combine(call.contiguous(x, "x"),
          {call.contiguous<int64_t>(places, "places"), call.optional<float>(weights, "weights"),
           Call::size(places, 1), adds_to_out},
          call.contiguous(y, "y"), {Call::size(y, 0), Call::size(y, 1)}, call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
  m.def("choose(Tensor logits, bool is_normalized, Tensor(a!) chosen, Tensor(b!) weights) -> ()");
  m.def(
      "choose_backward(Tensor d_weights, Tensor logits, bool is_normalized, Tensor chosen, Tensor "
      "weights, Tensor(a!) d_logits) -> ()");
  m.def(
      "sort_choices(Tensor chosen, Tensor(a!) choices, Tensor(b!) tokens, Tensor(c!) experts, "
      "Tensor(d!) places, Tensor(e!) ends) -> ()");
  m.def(
      "spread(Tensor x, Tensor? x_scale, Tensor places, Tensor(a!) y, Tensor(b!)? y_scale) -> ()");
  m.def("gather(Tensor x, Tensor tokens, Tensor ends, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("combine(Tensor x, Tensor places, Tensor? weights, bool adds_to_out, Tensor(a!) y) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("choose", TORCH_BOX(&choose_op));
  m.impl("choose_backward", TORCH_BOX(&choose_backward_op));
  m.impl("sort_choices", TORCH_BOX(&sort_choices_op));
  m.impl("spread", TORCH_BOX(&spread_op));
  m.impl("gather", TORCH_BOX(&gather_op));
  m.impl("combine", TORCH_BOX(&combine_op));
}

}  // namespace fp8lora
