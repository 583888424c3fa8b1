// Every launcher's schema. They are private: `fp8lora.ops` checks arguments, allocates outputs and
// defines the public ops, so that those exist, with their references, on a machine with no nvcc.
#include <torch/csrc/stable/library.h>

#include "adapter/params.h"
#include "attention/params.h"
#include "call.h"
#include "elementwise/params.h"
#include "gemm/params.h"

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

int* signal_of(const Call& call, const OptionalTensor& signal) {
  return signal ? call.strided<int>(*signal, "signal") : nullptr;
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
             int64_t tile_tokens, int64_t multicast, int64_t stages_per_poll) {
  const Call call(out);
  gemm::Params p = gemm_params(call, out, x, x_scale, scale, block_rows, block_columns, low);
  p.weight = call.matrix<uint8_t>(qdata, "qdata");
  if (low) p.up = call.matrix(up.value(), "up");
  p.adds_to_out = adds_to_out;
  p.bias = call.optional(bias, "bias");
  if (low) p.signal = signal_of(call, signal);
  p.tile = {int(tile_tokens), int(multicast), int(stages_per_poll)};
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

void to_ranks_op(Tensor x, Tensor factor, OptionalTensor signal, Tensor out) {
  const Call call(x);
  adapter::to_ranks(call.matrix(out, "out"), call.matrix(x, "x"), call.matrix(factor, "factor"),
                    signal_of(call, signal), call.stream());
}

void narrow_linear_op(Tensor x, Tensor weight, Tensor out) {
  const Call call(x);
  adapter::narrow_linear(call.matrix(out, "out"), call.matrix(x, "x"),
                         call.matrix(weight, "weight"), call.stream());
}

adapter::Groups groups_of(const Call& call, const Tensor& ends) {
  return {call.contiguous<int>(ends, "ends"), Call::size(ends, 0)};
}

void grouped_to_ranks_op(Tensor x, OptionalTensor tokens, Tensor factors, Tensor ends, Tensor out) {
  const Call call(x);
  adapter::grouped_to_ranks(
      {call.matrix(out, "out"), call.matrix(x, "x"), call.stack(factors, "factors"),
       call.optional<int64_t>(tokens, "tokens")},
      groups_of(call, ends), call.stream());
}

void grouped_over_tokens_op(Tensor x, OptionalTensor x_tokens, Tensor d_low, Tensor dy,
                            OptionalTensor dy_tokens, Tensor low, Tensor ends, Tensor da,
                            Tensor db) {
  const Call call(x);
  adapter::grouped_over_tokens(
      {call.stack(da, "da"), call.matrix(x, "x"), call.matrix(d_low, "d_low"),
       call.optional<int64_t>(x_tokens, "x_tokens")},
      {call.stack(db, "db"), call.matrix(dy, "dy"), call.matrix(low, "low"),
       call.optional<int64_t>(dy_tokens, "dy_tokens")},
      groups_of(call, ends), call.stream());
}

#define ACTIVATION double linear, double cubic
#define ACTIVATION_SCHEMA "float linear, float cubic"

// If `is_gated`, x holds an MLP's gate and up side by side.
void over_tokens_op(Tensor x, Tensor low, bool is_gated, ACTIVATION, Tensor out) {
  const Call call(x);
  Matrix first = call.matrix(x, "x"), up;
  if (is_gated) {
    first.columns /= 2;
    up = first;
    up.data = vector_at(first, 0, first.columns);
  }
  adapter::over_tokens(call.matrix(out, "out"), first, up, {float(linear), float(cubic)},
                       call.matrix(low, "low"), call.stream());
}

// The trailing arguments of every op that ends in a quantizer.
#define QUANTIZATION \
  OptionalTensor q, OptionalTensor scale, OptionalTensor column_scale, double amax_bound
#define QUANTIZATION_SCHEMA \
  "Tensor(y!)? q, Tensor(z!)? scale, Tensor? column_scale, float amax_bound"

Rows rows_of(const Call& call, const Tensor& result, QUANTIZATION) {
  return {Call::size(result, 0),
          Call::size(result, 1),
          call.optional<uint8_t>(q, "q"),
          q ? call.strided<float>(scale.value(), "scale") : nullptr,
          q && scale->size(1) > 1,
          call.optional<float>(column_scale, "column_scale"),
          float(amax_bound)};
}

std::pair<const void*, Dtype> any_float(const Tensor& x) {
  STD_TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous CUDA tensor");
  if (x.scalar_type() == ScalarType::BFloat16) return {x.data_ptr(), Dtype::kBf16};
  if (x.scalar_type() == ScalarType::Half) return {x.data_ptr(), Dtype::kFp16};
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::Float, "x has the wrong dtype");
  return {x.data_ptr(), Dtype::kFp32};
}

Floats fp32_or_bf16(const Call& call, const Tensor& tensor, const char* name) {
  if (tensor.scalar_type() == ScalarType::Float) return {call.strided<float>(tensor, name), true};
  return {call.strided<bf16>(tensor, name), false};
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

// `owners` holds each part's packed matrix, and `corners` its first row and column there.
void copy_blocks_op(std::vector<Tensor> packed, std::vector<Tensor> parts,
                    std::vector<int64_t> owners, std::vector<int64_t> corners,
                    std::vector<double> factors, bool unpack) {
  const Call call(packed.at(0));
  std::vector<adapter::Block> blocks;
  for (size_t i = 0; i < parts.size(); ++i) {
    const Tensor &whole = packed.at(owners.at(i)), &part = parts[i];
    const int row_stride = whole.stride(0), column_stride = whole.stride(1);
    bf16* corner = call.strided<bf16>(whole, "packed") + corners.at(2 * i) * row_stride +
                   corners.at(2 * i + 1) * column_stride;
    STD_TORCH_CHECK(part.is_contiguous(), "parts must be contiguous");
    blocks.push_back({corner, fp32_or_bf16(call, part, "parts"), Call::size(part, 0),
                      Call::size(part, 1), row_stride, column_stride, float(factors.at(i))});
  }
  adapter::copy_blocks(blocks, unpack, call.stream());
}

// Between one of PEFT's adapters and its ranks of a packed one: see `ops/stack_packing.py`.
void copy_stack_op(Tensor a_transposed, Tensor b, Tensor own_a, Tensor own_b, int64_t first_rank,
                   double scaling, bool unpack) {
  const Call call(b);
  STD_TORCH_CHECK(own_a.is_contiguous() && own_b.is_contiguous(), "parts must be contiguous");
  const int count = Call::size(b, 0), n = Call::size(b, 1), k = Call::size(a_transposed, 1);
  const int own = Call::size(own_a, 0) / count;
  const int64_t ranks = b.size(2);
  adapter::copy_stack(
      {call.contiguous(a_transposed, "a") + first_rank, fp32_or_bf16(call, own_a, "A"), count, k,
       own, k * ranks, ranks, float(scaling)},
      unpack, call.stream());
  adapter::copy_stack({call.contiguous(b, "b") + first_rank, fp32_or_bf16(call, own_b, "B"), n,
                       count, own, ranks, n * ranks, 1.f},
                      unpack, call.stream());
}

void logprobs_op(Tensor logits, Tensor targets, double temperature, double cap, Tensor chosen,
                 Tensor entropy, OptionalTensor gradient) {
  const Call call(logits);
  logprobs(call.matrix(logits, "logits"), call.contiguous<int64_t>(targets, "targets"), temperature,
           cap, call.contiguous<float>(chosen, "chosen"),
           call.contiguous<float>(entropy, "entropy"),
           gradient ? call.matrix(*gradient, "gradient") : Matrix{}, call.stream());
}

void draw_op(Tensor logits, Tensor seeds, Tensor positions, double temperature, Tensor tokens,
             Tensor chosen) {
  const Call call(logits);
  draw(call.matrix(logits, "logits"), call.contiguous<int64_t>(seeds, "seeds"),
       call.contiguous<int64_t>(positions, "positions"), temperature,
       call.contiguous<int64_t>(tokens, "tokens"), call.contiguous<float>(chosen, "chosen"),
       call.stream());
}

// Each adapter's ranks end where the next one's begin.
std::vector<adapter::Dropout> dropouts_of(const Call& call, const std::vector<int64_t>& rank_ends,
                                          const std::vector<int64_t>& thresholds,
                                          const Tensor& seeds) {
  STD_TORCH_CHECK(seeds.is_contiguous() && seeds.numel() == int64_t(rank_ends.size()),
                  "seeds must hold one value for each adapter");
  std::vector<adapter::Dropout> dropouts;
  for (size_t i = 0; i < rank_ends.size(); ++i) {
    dropouts.push_back({i ? int(rank_ends[i - 1]) : 0, int(rank_ends[i]),
                        uint32_t(thresholds.at(i)), call.strided<int64_t>(seeds, "seeds") + i});
  }
  return dropouts;
}

#define DROPOUT std::vector<int64_t> rank_ends, std::vector<int64_t> thresholds, Tensor seeds
#define DROPOUT_SCHEMA "int[] rank_ends, int[] thresholds, Tensor seeds"

void dropout_down_op(Tensor x, Tensor a, Tensor low, DROPOUT) {
  const Call call(x);
  for (const auto& dropout : dropouts_of(call, rank_ends, thresholds, seeds)) {
    adapter::dropout_down(call.matrix(x, "x"), call.matrix(a, "a"), call.matrix(low, "low"),
                          dropout, call.stream());
  }
}

void dropout_a_gradient_op(Tensor x, Tensor d_low, Tensor partial_sums, DROPOUT) {
  const Call call(x);
  for (const auto& dropout : dropouts_of(call, rank_ends, thresholds, seeds)) {
    adapter::dropout_a_gradient(call.matrix(x, "x"), call.matrix(d_low, "d_low"),
                                call.contiguous<float>(partial_sums, "partial_sums"),
                                Call::size(partial_sums, 0), dropout, call.stream());
  }
}

void dropout_x_gradient_op(Tensor d_low, Tensor a_transposed, Tensor dx, DROPOUT) {
  const Call call(dx);
  for (const auto& dropout : dropouts_of(call, rank_ends, thresholds, seeds)) {
    adapter::dropout_x_gradient(call.matrix(d_low, "d_low"),
                                call.matrix(a_transposed, "a_transposed"), call.matrix(dx, "dx"),
                                dropout, call.stream());
  }
}

void sum_rows_op(Tensor x, Tensor rows, OptionalTensor offsets, Tensor out) {
  const Call call(x);
  attention::sum_rows(call.matrix(x, "x"), call.contiguous<int>(rows, "rows"),
                      call.optional<int>(offsets, "offsets"), call.matrix(out, "out"),
                      call.stream());
}

// Heads lie side by side in the rows of each matrix.
void attention_backward_op(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,
                           Tensor query_tiles, Tensor key_tiles, double scale, int64_t window,
                           Tensor delta, Tensor dq, Tensor dk, Tensor dv) {
  const Call call(q);
  auto tiles = [&](const Tensor& table, const char* name) {
    STD_TORCH_CHECK(table.size(1) * sizeof(int) == sizeof(attention::Tile), name, " is misshapen");
    return attention::Tiles{
        reinterpret_cast<const attention::Tile*>(call.contiguous<int>(table, name)),
        Call::size(table, 0)};
  };
  const int heads = Call::size(lse, 0), dim = Call::size(q, 1) / heads;
  attention::backward({call.matrix(q, "q"), call.matrix(k, "k"), call.matrix(v, "v"),
                       call.matrix(out, "out"), call.matrix(d_out, "d_out"), call.matrix(dq, "dq"),
                       call.matrix(dk, "dk"), call.matrix(dv, "dv"),
                       call.contiguous<float>(lse, "lse"), call.contiguous<float>(delta, "delta"),
                       tiles(query_tiles, "query_tiles"), tiles(key_tiles, "key_tiles"), heads,
                       Call::size(k, 1) / dim, dim, int(window), float(scale)},
                      call.stream());
}

void decode_attention_op(Tensor q, Tensor keys, Tensor values, Tensor page_table, Tensor key_counts,
                         double scale, Tensor out) {
  const Call call(q);
  STD_TORCH_CHECK(page_table.stride(1) == 1, "page_table must be row-major");
  attention::decode(
      {call.contiguous(q, "q"), call.strided<bf16>(keys, "keys"),
       call.strided<bf16>(values, "values"), call.contiguous(out, "out"),
       call.strided<int>(page_table, "page_table"), call.strided<int>(key_counts, "key_counts"),
       page_table.stride(0), keys.stride(0), keys.stride(2), uint32_t(keys.stride(1)),
       Divisor(keys.size(1)), Call::size(q, 0), Call::size(q, 1), Call::size(keys, 2),
       Call::size(q, 2), float(scale)},
      call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY(_fp8lora, m) {
  m.def(
      "gemm(Tensor(a!) out, bool adds_to_out, Tensor x, Tensor? x_scale, Tensor qdata, "
      "Tensor scale, int block_rows, int block_columns, bool backward, Tensor? bias, Tensor? low, "
      "Tensor? up, Tensor? signal, int tile_tokens, int multicast, int stages_per_poll) -> ()");
  m.def(
      "grouped_gemm(Tensor(a!) out, Tensor x, Tensor? x_scale, Tensor qdata, Tensor scale, "
      "int block_rows, int block_columns, bool backward, Tensor ends, Tensor? low, Tensor? up, "
      "int tile_tokens, int multicast) -> ()");
  m.def("to_ranks(Tensor x, Tensor factor, Tensor(b!)? signal, Tensor(a!) out) -> ()");
  m.def("narrow_linear(Tensor x, Tensor weight, Tensor(a!) out) -> ()");
  m.def("over_tokens(Tensor x, Tensor low, bool is_gated, " ACTIVATION_SCHEMA
        ", Tensor(a!) out) -> ()");
  m.def(
      "grouped_to_ranks(Tensor x, Tensor? tokens, Tensor factors, Tensor ends, Tensor(a!) out) -> "
      "()");
  m.def(
      "grouped_over_tokens(Tensor x, Tensor? x_tokens, Tensor d_low, Tensor dy, Tensor? dy_tokens, "
      "Tensor low, Tensor ends, Tensor(a!) da, Tensor(b!) db) -> ()");
  m.def("quantize_rows(Tensor x, " QUANTIZATION_SCHEMA ") -> ()");
  m.def(
      "quantize_blocks(Tensor x, Tensor(a!) q, Tensor(b!) scale, int block_rows, "
      "int block_columns) -> ()");
  m.def(
      "rms_norm(Tensor x, Tensor? residual, Tensor weight, float eps, float offset, "
      "Tensor(a!)? total, Tensor(b!) y, " QUANTIZATION_SCHEMA ") -> ()");
  m.def(
      "rms_norm_backward(Tensor dy, Tensor x, Tensor? d_total, Tensor weight, float eps, "
      "float offset, Tensor(a!) dx, " QUANTIZATION_SCHEMA ") -> ()");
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
  m.def("swiglu(Tensor gate_up, " ACTIVATION_SCHEMA ", Tensor(a!) y, " QUANTIZATION_SCHEMA
        ") -> ()");
  m.def("routed_swiglu_backward(Tensor dy, Tensor gate_up, " ACTIVATION_SCHEMA
        ", Tensor choices, Tensor experts, Tensor weights, Tensor? low, Tensor(a!) d_weights, "
        "Tensor(b!) weighted_y, Tensor(d!)? weighted_low, Tensor(c!) dx, " QUANTIZATION_SCHEMA
        ") -> ()");
  m.def("swiglu_backward(Tensor dy, Tensor gate_up, " ACTIVATION_SCHEMA
        ", Tensor(a!) dx, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("norm_rotary(" ROTARY_SCHEMA ", Tensor(a!) q, Tensor(b!) k) -> ()");
  m.def("norm_rotary_to_cache(" ROTARY_SCHEMA
        ", Tensor(a!) q, Tensor(b!) keys, Tensor(b!) values, Tensor slots) -> ()");
  m.def("norm_rotary_backward(Tensor dq, Tensor dk, Tensor dv, Tensor? d_gates, " ROTARY_SCHEMA
        ", Tensor(a!) dx, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("gate_heads(" OUTPUT_GATE_SCHEMA ", Tensor(a!) y, " QUANTIZATION_SCHEMA ") -> ()");
  m.def("gate_heads_backward(Tensor dy, " OUTPUT_GATE_SCHEMA
        ", Tensor(a!) dx, Tensor(b!) d_gates) -> ()");
  m.def("convolve(" CONVOLUTION_SCHEMA ", Tensor? dy, Tensor(a!) y) -> ()");
  m.def("convolve_backward(" CONVOLUTION_SCHEMA
        ", Tensor readers, Tensor offsets, Tensor d_sums, Tensor d_rest, Tensor(a!) "
        "dx, " QUANTIZATION_SCHEMA ") -> ()");
  m.def(
      "copy_blocks(Tensor[] packed, Tensor[] parts, int[] owners, int[] corners, float[] factors, "
      "bool unpack) -> ()");
  m.def(
      "copy_stack(Tensor(a!) a_transposed, Tensor(b!) b, Tensor(c!) own_a, Tensor(d!) own_b, int "
      "first_rank, float scaling, bool unpack) -> ()");
  m.def(
      "logprobs(Tensor logits, Tensor targets, float temperature, float cap, Tensor(a!) chosen, "
      "Tensor(b!) entropy, Tensor(c!)? gradient) -> ()");
  m.def(
      "draw(Tensor logits, Tensor seeds, Tensor positions, float temperature, Tensor(a!) tokens, "
      "Tensor(b!) chosen) -> ()");
  m.def("dropout_down(Tensor x, Tensor a, Tensor(a!) low, " DROPOUT_SCHEMA ") -> ()");
  m.def("dropout_a_gradient(Tensor x, Tensor d_low, Tensor(a!) partial_sums, " DROPOUT_SCHEMA
        ") -> ()");
  m.def("dropout_x_gradient(Tensor d_low, Tensor a_transposed, Tensor(a!) dx, " DROPOUT_SCHEMA
        ") -> ()");
  m.def("sum_rows(Tensor x, Tensor rows, Tensor? offsets, Tensor(a!) out) -> ()");
  m.def(
      "attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
      "Tensor query_tiles, Tensor key_tiles, float scale, int window, Tensor(a!) delta, "
      "Tensor(b!) dq, Tensor(c!) dk, Tensor(d!) dv) -> ()");
  m.def(
      "decode_attention(Tensor q, Tensor keys, Tensor values, Tensor page_table, Tensor "
      "key_counts, float scale, Tensor(a!) out) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("gemm", TORCH_BOX(&gemm_op));
  m.impl("grouped_gemm", TORCH_BOX(&grouped_gemm_op));
  m.impl("to_ranks", TORCH_BOX(&to_ranks_op));
  m.impl("narrow_linear", TORCH_BOX(&narrow_linear_op));
  m.impl("over_tokens", TORCH_BOX(&over_tokens_op));
  m.impl("grouped_to_ranks", TORCH_BOX(&grouped_to_ranks_op));
  m.impl("grouped_over_tokens", TORCH_BOX(&grouped_over_tokens_op));
  m.impl("quantize_rows", TORCH_BOX(&quantize_rows_op));
  m.impl("quantize_blocks", TORCH_BOX(&quantize_blocks_op));
  m.impl("rms_norm", TORCH_BOX(&rms_norm_op));
  m.impl("rms_norm_backward", TORCH_BOX(&rms_norm_backward_op));
  m.impl("choose", TORCH_BOX(&choose_op));
  m.impl("choose_backward", TORCH_BOX(&choose_backward_op));
  m.impl("sort_choices", TORCH_BOX(&sort_choices_op));
  m.impl("spread", TORCH_BOX(&spread_op));
  m.impl("gather", TORCH_BOX(&gather_op));
  m.impl("combine", TORCH_BOX(&combine_op));
  m.impl("swiglu", TORCH_BOX(&swiglu_op));
  m.impl("routed_swiglu_backward", TORCH_BOX(&routed_swiglu_backward_op));
  m.impl("swiglu_backward", TORCH_BOX(&swiglu_backward_op));
  m.impl("norm_rotary", TORCH_BOX(&norm_rotary_op));
  m.impl("norm_rotary_to_cache", TORCH_BOX(&norm_rotary_to_cache_op));
  m.impl("norm_rotary_backward", TORCH_BOX(&norm_rotary_backward_op));
  m.impl("gate_heads", TORCH_BOX(&gate_heads_op));
  m.impl("gate_heads_backward", TORCH_BOX(&gate_heads_backward_op));
  m.impl("convolve", TORCH_BOX(&convolve_op));
  m.impl("convolve_backward", TORCH_BOX(&convolve_backward_op));
  m.impl("copy_blocks", TORCH_BOX(&copy_blocks_op));
  m.impl("copy_stack", TORCH_BOX(&copy_stack_op));
  m.impl("logprobs", TORCH_BOX(&logprobs_op));
  m.impl("draw", TORCH_BOX(&draw_op));
  m.impl("dropout_down", TORCH_BOX(&dropout_down_op));
  m.impl("dropout_a_gradient", TORCH_BOX(&dropout_a_gradient_op));
  m.impl("dropout_x_gradient", TORCH_BOX(&dropout_x_gradient_op));
  m.impl("sum_rows", TORCH_BOX(&sum_rows_op));
  m.impl("attention_backward", TORCH_BOX(&attention_backward_op));
  m.impl("decode_attention", TORCH_BOX(&decode_attention_op));
}

}  // namespace fp8lora
