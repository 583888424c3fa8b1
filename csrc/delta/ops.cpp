// The launchers of a delta net's convolution and rule.
#include "../call.h"
#include "params.h"

namespace fp8lora {
namespace {

#define CONVOLUTION Tensor x, Tensor weight, Tensor sources
#define CONVOLUTION_SCHEMA "Tensor x, Tensor weight, Tensor sources"

Convolution convolution_of(const Call& call, Tensor x, Tensor weight, OptionalTensor sources) {
  STD_TORCH_CHECK(weight.size(1) == Convolution::kTaps, "weight has the wrong number of taps");
  const Matrix input = call.matrix(x, "x");
  return {static_cast<const bf16*>(input.data),   call.contiguous(weight, "weight"),
          call.optional<int>(sources, "sources"), input.columns,
          int(input.pitch / sizeof(bf16)),        Call::size(weight, 0)};
}

void convolve_op(CONVOLUTION, OptionalTensor dy, Tensor y) {
  const Call call(x);
  const Terms terms{call.optional(dy, "dy"), dy ? Call::size(*dy, 1) : 0};
  convolve(convolution_of(call, x, weight, sources), terms, call.matrix(y, "y"), call.stream());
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

const Sequence* sequences_of(const Call& call, const Tensor& table) {
  STD_TORCH_CHECK(table.size(1) * sizeof(int) == sizeof(Sequence), "sequences has other fields");
  return reinterpret_cast<const Sequence*>(call.contiguous<int>(table, "sequences"));
}

// `Element`s that lie in a matrix of `T`.
template <class Element, class T = bf16>
Strided<Element> strided(const Call& call, const Tensor& tensor, const char* name, int columns) {
  const Matrix matrix = call.matrix<T>(tensor, name);
  STD_TORCH_CHECK(matrix.columns * sizeof(T) == columns * sizeof(Element), name,
                  " has the wrong width");
  return {static_cast<Element*>(matrix.data), matrix.pitch};
}

void convolve_pages_op(Tensor x, Tensor weight, Tensor sequences, int64_t most_rows, Tensor windows,
                       Tensor y) {
  const Call call(x);
  const Convolution c = convolution_of(call, x, weight, std::nullopt);
  const int ring_rows = Call::size(windows, 1) / c.channels;
  STD_TORCH_CHECK(ring_rows >= Convolution::kTaps - 1, "windows has too few rows");
  convolve_pages(c, sequences_of(call, sequences), Call::size(sequences, 0), most_rows,
                 strided<bf16>(call, windows, "windows", ring_rows * c.channels), ring_rows,
                 call.contiguous(y, "y"), call.stream());
}

#define RULE                                                                                       \
  Tensor q, Tensor k, Tensor v, Tensor decay, Tensor strength, Tensor log_rate, Tensor decay_bias, \
      Tensor sequences, Tensor states, Tensor open_rows, OptionalTensor images
#define RULE_NAMES \
  q, k, v, decay, strength, log_rate, decay_bias, sequences, states, open_rows, images
#define RULE_SCHEMA                                                                \
  "Tensor q, Tensor k, Tensor v, Tensor decay, Tensor strength, Tensor log_rate, " \
  "Tensor decay_bias, Tensor sequences, Tensor(a!) states, Tensor(b!) open_rows, " \
  "Tensor(c!)? images"

delta::Rule rule_of(const Call& call, RULE) {
  using namespace delta;
  const int heads = Call::size(log_rate, 0), key_heads = Call::size(k, 1) / kDim;
  STD_TORCH_CHECK(key_heads > 0 && heads % key_heads == 0, "the key heads do not divide the heads");
  const int drafts = open_rows.size(1) * sizeof(bf16) / (heads * sizeof(OpenRow)) - kChunk;
  STD_TORCH_CHECK(0 <= drafts && drafts < kChunk, "open_rows must hold from 16 to 31 rows");
  auto logits = [&](const Tensor& tensor, const char* name) -> Strided<const bf16> {
    STD_TORCH_CHECK(tensor.size(1) == heads && (heads == 1 || tensor.stride(1) == 1), name,
                    " must have a row's heads side by side");
    return {call.strided<bf16>(tensor, name), tensor.stride(0) * int64_t(sizeof(bf16))};
  };
  return {strided<const bf16>(call, q, "q", key_heads * kDim),
          strided<const bf16>(call, k, "k", key_heads * kDim),
          strided<const bf16>(call, v, "v", heads * kDim),
          logits(decay, "decay"),
          logits(strength, "strength"),
          call.contiguous(log_rate, "log_rate"),
          call.contiguous(decay_bias, "decay_bias"),
          sequences_of(call, sequences),
          Call::size(sequences, 0),
          heads,
          heads / key_heads,
          drafts,
          strided<float, float>(call, states, "states", heads * kDim * kDim),
          strided<OpenRow>(call, open_rows, "open_rows", heads * (kChunk + drafts)),
          call.optional(images, "images")};
}

void delta_rule_op(RULE, int64_t most_rows, bool zeroes_padding, OptionalTensor out) {
  const Call call(q);
  STD_TORCH_CHECK(images || out, "it writes images, out or both");
  const auto rows = out ? strided<bf16>(call, *out, "out", Call::size(v, 1)) : Strided<bf16>{};
  delta::forward(rule_of(call, RULE_NAMES), {rows, zeroes_padding ? Call::size(out.value(), 0) : 0},
                 most_rows, call.stream());
}

void delta_rule_backward_op(RULE, Tensor d_out, OptionalTensor d_ends, Tensor dq, Tensor dk,
                            Tensor dv, Tensor d_log_decay, Tensor d_log_strength,
                            OptionalTensor d_starts) {
  const Call call(q);
  STD_TORCH_CHECK(images, "the backward needs the forward's images");
  const delta::Gradients gradients{call.contiguous(dq, "dq"),
                                   call.contiguous(dk, "dk"),
                                   call.contiguous(dv, "dv"),
                                   call.contiguous<float>(d_log_decay, "d_log_decay"),
                                   call.contiguous<float>(d_log_strength, "d_log_strength"),
                                   Call::size(q, 0),
                                   call.optional<float>(d_ends, "d_ends"),
                                   call.optional<float>(d_starts, "d_starts")};
  delta::backward(rule_of(call, RULE_NAMES),
                  strided<const bf16>(call, d_out, "d_out", Call::size(v, 1)), gradients,
                  call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
  m.def("convolve(" CONVOLUTION_SCHEMA ", Tensor? dy, Tensor(a!) y) -> ()");
  m.def("convolve_backward(" CONVOLUTION_SCHEMA
        ", Tensor readers, Tensor offsets, Tensor d_sums, Tensor d_rest, Tensor(a!) "
        "dx, " QUANTIZATION_SCHEMA ") -> ()");
  m.def(
      "convolve_pages(Tensor x, Tensor weight, Tensor sequences, int most_rows, "
      "Tensor(a!) windows, Tensor(b!) y) -> ()");
  m.def("delta_rule(" RULE_SCHEMA ", int most_rows, bool zeroes_padding, Tensor(d!)? out) -> ()");
  m.def("delta_rule_backward(" RULE_SCHEMA
        ", Tensor d_out, Tensor? d_ends, Tensor(d!) dq, "
        "Tensor(e!) dk, Tensor(f!) dv, Tensor(g!) d_log_decay, Tensor(h!) d_log_strength, "
        "Tensor(i!)? d_starts) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("convolve", TORCH_BOX(&convolve_op));
  m.impl("convolve_backward", TORCH_BOX(&convolve_backward_op));
  m.impl("convolve_pages", TORCH_BOX(&convolve_pages_op));
  m.impl("delta_rule", TORCH_BOX(&delta_rule_op));
  m.impl("delta_rule_backward", TORCH_BOX(&delta_rule_backward_op));
}

}  // namespace fp8lora
