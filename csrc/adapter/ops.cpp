// The launchers of an adapter's products, packing and dropout.
#include "../call.h"
#include "params.h"

namespace fp8lora {
namespace {

void to_ranks_op(Tensor x, Tensor factor, OptionalTensor signal, Tensor out) {
  const Call call(x);
  adapter::to_ranks(call.matrix(out, "out"), call.matrix(x, "x"), call.matrix(factor, "factor"),
                    signal_of(call, signal), call.stream());
}

void narrow_linear_op(Tensor x, Tensor weight, OptionalTensor second, OptionalTensor addend,
                      Tensor out) {
  const Call call(x);
  STD_TORCH_CHECK(out.is_contiguous(), "out must be contiguous");
  const int outputs = Call::size(out, 1);
  const Matrix below = second ? call.matrix(*second, "second") : Matrix{};
  adapter::narrow_linear(
      {fp32_or_bf16(call, out, "out"), outputs, outputs, call.optional(addend, "addend")},
      call.matrix(x, "x"), {call.matrix(weight, "weight"), below, outputs, Call::size(x, 1)},
      call.stream());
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

// Between one of PEFT's adapters and its ranks of a packed one: see `ops/adapter/stack_packing.py`.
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

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
  m.def("to_ranks(Tensor x, Tensor factor, Tensor(b!)? signal, Tensor(a!) out) -> ()");
  m.def(
      "narrow_linear(Tensor x, Tensor weight, Tensor? second, Tensor? addend, Tensor(a!) out) -> "
      "()");
  m.def(
      "grouped_to_ranks(Tensor x, Tensor? tokens, Tensor factors, Tensor ends, Tensor(a!) out) -> "
      "()");
  m.def(
      "grouped_over_tokens(Tensor x, Tensor? x_tokens, Tensor d_low, Tensor dy, Tensor? dy_tokens, "
      "Tensor low, Tensor ends, Tensor(a!) da, Tensor(b!) db) -> ()");
  m.def("over_tokens(Tensor x, Tensor low, bool is_gated, " ACTIVATION_SCHEMA
        ", Tensor(a!) out) -> ()");
  m.def(
      "copy_blocks(Tensor[] packed, Tensor[] parts, int[] owners, int[] corners, float[] factors, "
      "bool unpack) -> ()");
  m.def(
      "copy_stack(Tensor(a!) a_transposed, Tensor(b!) b, Tensor(c!) own_a, Tensor(d!) own_b, int "
      "first_rank, float scaling, bool unpack) -> ()");
  m.def("dropout_down(Tensor x, Tensor a, Tensor(a!) low, " DROPOUT_SCHEMA ") -> ()");
  m.def("dropout_a_gradient(Tensor x, Tensor d_low, Tensor(a!) partial_sums, " DROPOUT_SCHEMA
        ") -> ()");
  m.def("dropout_x_gradient(Tensor d_low, Tensor a_transposed, Tensor(a!) dx, " DROPOUT_SCHEMA
        ") -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("to_ranks", TORCH_BOX(&to_ranks_op));
  m.impl("narrow_linear", TORCH_BOX(&narrow_linear_op));
  m.impl("grouped_to_ranks", TORCH_BOX(&grouped_to_ranks_op));
  m.impl("grouped_over_tokens", TORCH_BOX(&grouped_over_tokens_op));
  m.impl("over_tokens", TORCH_BOX(&over_tokens_op));
  m.impl("copy_blocks", TORCH_BOX(&copy_blocks_op));
  m.impl("copy_stack", TORCH_BOX(&copy_stack_op));
  m.impl("dropout_down", TORCH_BOX(&dropout_down_op));
  m.impl("dropout_a_gradient", TORCH_BOX(&dropout_a_gradient_op));
  m.impl("dropout_x_gradient", TORCH_BOX(&dropout_x_gradient_op));
}

}  // namespace fp8lora
