// The launchers of attention.
#include "../call.h"
#include "params.h"

namespace fp8lora {
namespace {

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

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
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
  m.impl("sum_rows", TORCH_BOX(&sum_rows_op));
  m.impl("attention_backward", TORCH_BOX(&attention_backward_op));
  m.impl("decode_attention", TORCH_BOX(&decode_attention_op));
}

}  // namespace fp8lora
