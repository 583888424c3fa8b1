// The launchers of attention.
#include <numeric>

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

// A table of int32 whose rows are records.
template <class Record>
Record* records(const Call& call, const Tensor& table, const char* name) {
  STD_TORCH_CHECK(table.size(table.dim() - 1) * sizeof(int) == sizeof(Record), name,
                  " is misshapen");
  return reinterpret_cast<Record*>(call.contiguous<int>(table, name));
}

attention::Tiles tiles_of(const Call& call, const Tensor& table, const char* name) {
  return {records<attention::Tile>(call, table, name), Call::size(table, 0)};
}

// Heads lie side by side in the rows of each matrix.
void attention_backward_op(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse,
                           Tensor query_tiles, Tensor key_tiles, double scale, int64_t window,
                           OptionalTensor mask, Tensor delta, Tensor dq, Tensor dk, Tensor dv) {
  const Call call(q);
  STD_TORCH_CHECK(!mask || (mask->size(0) >= q.size(0) + attention::kTileRows &&
                            mask->size(1) >= k.size(0) + attention::kTileRows),
                  "mask has no rows or columns to spare");
  const int heads = Call::size(lse, 0), dim = Call::size(q, 1) / heads;
  attention::backward(
      {call.matrix(q, "q"), call.matrix(k, "k"), call.matrix(v, "v"), call.matrix(out, "out"),
       call.matrix(d_out, "d_out"), call.matrix(dq, "dq"), call.matrix(dk, "dk"),
       call.matrix(dv, "dv"), call.contiguous<float>(lse, "lse"),
       call.contiguous<float>(delta, "delta"), tiles_of(call, query_tiles, "query_tiles"),
       tiles_of(call, key_tiles, "key_tiles"), heads, Call::size(k, 1) / dim, dim, int(window),
       float(scale), call.optional<bool>(mask, "mask"), mask ? mask->size(1) : 0},
      call.stream());
}

attention::Forward forward_of(const Call& call, const Tensor& q, const Tensor& out,
                              const attention::Keys& keys, int kv_heads, int dim, int64_t window,
                              double scale) {
  const int heads = Call::size(q, 1) / dim;
  STD_TORCH_CHECK(heads % kv_heads == 0, "the query heads must be a multiple of the key heads");
  STD_TORCH_CHECK(scale > 0, "scale must be positive");
  return {call.matrix(q, "q"),
          call.matrix(out, "out"),
          keys,
          heads,
          kv_heads,
          dim,
          Divisor(heads / kv_heads),
          int(window),
          float(scale)};
}

// `key_rows` has the token of each of the segments' keys, unless no segment shares any.
void attention_op(Tensor q, Tensor k, Tensor v, OptionalTensor key_rows, Tensor query_tiles,
                  double scale, int64_t window, OptionalTensor folded, Tensor out, Tensor lse) {
  const Call call(q);
  const int dim = Call::size(q, 1) / Call::size(lse, 0);
  const attention::Keys keys{call.matrix(k, "k"),
                             call.matrix(v, "v"),
                             call.optional<int>(key_rows, "key_rows"),
                             Divisor(1),
                             1,
                             0,
                             2 * dim,
                             false,
                             nullptr};
  attention::prefill({forward_of(call, q, out, keys, Call::size(k, 1) / dim, dim, window, scale),
                      tiles_of(call, query_tiles, "query_tiles"), nullptr,
                      call.contiguous<float>(lse, "lse"), call.optional<float>(folded, "folded")},
                     call.stream());
}

void plan_attention_op(Tensor page_table, Tensor query_starts, Tensor key_counts, int64_t page_size,
                       int64_t window, int64_t few_queries, int64_t piece_queries, bool fills_gpu,
                       Tensor counts, Tensor pieces, Tensor tiles) {
  const Call call(page_table);
  const int sequences = Call::size(key_counts, 0);
  STD_TORCH_CHECK(page_table.stride(1) == 1, "page_table must be row-major");
  STD_TORCH_CHECK(sequences * page_table.stride(0) * page_size <= INT_MAX,
                  "page_table has room for 2^31 keys or more");
  STD_TORCH_CHECK(sequences <= 12288, "a step has over 12288 sequences");
  attention::plan(
      {call.strided<int>(page_table, "page_table"), call.strided<int>(query_starts, "query_starts"),
       call.strided<int>(key_counts, "key_counts"), page_table.stride(0), sequences,
       ceil_div(page_table.size(1) * page_size, attention::kSpan), int(page_size), int(window),
       int(few_queries), int(piece_queries), Call::size(pieces, 0), fills_gpu,
       records<attention::Counts>(call, counts, "counts"),
       records<attention::Piece>(call, pieces, "pieces"),
       records<attention::Tile>(call, tiles, "tiles")},
      call.stream());
}

// `keys` and `values` are [pages, page_size, heads, dim].
attention::Keys cache_of(const Call& call, const Tensor& keys, const Tensor& values,
                         const Tensor& page_table) {
  constexpr int kUnit = 64;  // elements. Counted in these, an int reaches through 256 GiB
  for (int dim = 0; dim < 4; ++dim) {
    const bool is_whole = dim == 3 ? keys.stride(dim) == 1 : keys.stride(dim) % kUnit == 0;
    STD_TORCH_CHECK(keys.size(dim) == 1 || (is_whole && keys.stride(dim) == values.stride(dim)),
                    "keys and values must have the same strides, in whole 128 bytes");
  }
  return {{call.strided<bf16>(keys, "keys"), 0, 0, 2 * kUnit},
          {call.strided<bf16>(values, "values"), 0, 0, 2 * kUnit},
          call.strided<int>(page_table, "page_table"),
          Divisor(keys.size(1)),
          int(keys.stride(0) / kUnit),
          int(keys.stride(1) / kUnit),
          2 * keys.stride(2),
          true,
          nullptr};
}

// `keys` and `values` are e4m3 [pages, page_size, heads, dim], and `scales` has two floats for each
// of their heads. All three are views of the same pages.
attention::Fp8Pages fp8_pages_of(const Call& call, const Tensor& keys, const Tensor& values,
                                 const Tensor& scales) {
  int64_t bytes[3];
  for (int dim = 0; dim < 3; ++dim) {
    bytes[dim] = keys.size(dim) == 1 ? 0 : keys.stride(dim);
    const int64_t of_scales = dim == 1 ? 8 : bytes[dim];
    const bool agree = values.stride(dim) == bytes[dim] && 4 * scales.stride(dim) == of_scales;
    STD_TORCH_CHECK(keys.size(dim) == 1 || (agree && bytes[dim] % 16 == 0),
                    "keys, values and scales must share their pages, in whole 16 bytes");
  }
  return {{call.strided<uint8_t>(keys, "keys"), call.strided<uint8_t>(values, "values")},
          call.strided<float>(scales, "scales"),
          Call::size(keys, 1),
          Call::size(keys, 3),
          bytes[0],
          bytes[1],
          bytes[2]};
}

attention::Keys fp8_cache_of(const Call& call, const Tensor& keys, const Tensor& values,
                             const Tensor& scales, const Tensor& page_table) {
  const auto pages = fp8_pages_of(call, keys, values, scales);
  STD_TORCH_CHECK(pages.page_size % attention::kFp8Run == 0 && pages.token_bytes == 2 * pages.dim,
                  "an FP8 page must be runs of 16 tokens, with each one's key and value together");
  const int64_t unit = std::max<int64_t>(1, std::gcd(pages.page_bytes, pages.token_bytes));
  STD_TORCH_CHECK(keys.size(0) * (pages.page_bytes / unit) <= INT_MAX, "the cache is too large");
  return {{pages.data[0], 0, 0, unit},
          {pages.data[1], 0, 0, unit},
          call.strided<int>(page_table, "page_table"),
          Divisor(pages.page_size),
          int(pages.page_bytes / unit),
          int(pages.token_bytes / unit),
          pages.head_bytes,
          true,
          pages.scales};
}

void round_heads_op(Tensor k, Tensor v, int64_t dim, Tensor out) {
  const Call call(k);
  attention::round_heads(
      {call.matrix(k, "k"), call.matrix(v, "v"), int(dim), call.contiguous(out, "out")},
      call.stream());
}

void store_heads_op(Tensor k, Tensor v, Tensor keys, Tensor values, Tensor scales, Tensor slots) {
  const Call call(k);
  STD_TORCH_CHECK(slots.size(0) >= k.size(0) && slots.is_contiguous(), "a token lacks its slot");
  attention::round_heads(
      {call.matrix(k, "k"), call.matrix(v, "v"), Call::size(k, 1) / Call::size(keys, 2), nullptr,
       fp8_pages_of(call, keys, values, scales), call.strided<int64_t>(slots, "slots")},
      call.stream());
}

void paged_attention_op(Tensor q, Tensor keys, Tensor values, OptionalTensor scales,
                        Tensor page_table, double scale, int64_t window, Tensor counts,
                        Tensor pieces, Tensor tiles, Tensor arrivals, Tensor sums, Tensor totals,
                        OptionalTensor folded, Tensor out, OptionalTensor lse) {
  const Call call(q);
  STD_TORCH_CHECK(!lse || tiles.size(0) == 0, "only a step that decodes gives lse");
  STD_TORCH_CHECK(q.is_contiguous() && out.is_contiguous(), "q and out must be contiguous");
  const auto cache = scales ? fp8_cache_of(call, keys, values, *scales, page_table)
                            : cache_of(call, keys, values, page_table);
  const auto shared =
      forward_of(call, q, out, cache, Call::size(keys, 2), Call::size(keys, 3), window, scale);
  const auto* found = records<attention::Counts>(call, counts, "counts");
  attention::decode(
      {shared, found, records<attention::Piece>(call, pieces, "pieces"), Call::size(pieces, 0),
       Call::size(sums, 2), call.contiguous<int>(arrivals, "arrivals"),
       call.contiguous<float>(sums, "sums"), call.contiguous<float>(totals, "totals"),
       call.optional<float>(lse, "lse")},
      call.stream());
  if (tiles.size(0) == 0) return;
  attention::prefill({shared, tiles_of(call, tiles, "tiles"), &found->tiles, nullptr,
                      call.optional<float>(folded, "folded")},
                     call.stream());
}

void choose_blocks_op(Tensor queries, Tensor sequences, Tensor positions, Tensor keys,
                      Tensor page_table, int64_t spacing, int64_t block, Tensor scores,
                      Tensor places, Tensor counts) {
  const Call call(queries);
  const bf16* first_key = call.strided<bf16>(keys, "keys");
  const auto offsets =
      reinterpret_cast<uintptr_t>(first_key) | 2 * (keys.stride(0) | keys.stride(1));
  STD_TORCH_CHECK(!first_key || (keys.stride(2) == 1 && offsets % 16 == 0), "keys must be aligned");
  attention::choose_blocks(
      {call.contiguous(queries, "queries"), call.contiguous<int64_t>(sequences, "sequences"),
       call.contiguous<int64_t>(positions, "positions"), Call::size(queries, 1),
       Call::size(queries, 2), first_key, call.strided<int>(page_table, "page_table"),
       keys.stride(0), keys.stride(1), page_table.stride(0), Call::size(keys, 1), int(spacing),
       Call::size(scores, 1), int(block), Call::size(places, 1) / int(block) - 1,
       call.contiguous<float>(scores, "scores"), call.contiguous<int>(places, "places"),
       call.contiguous<int>(counts, "counts")},
      Call::size(queries, 0), call.stream());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(_fp8lora, m) {
  m.def("sum_rows(Tensor x, Tensor rows, Tensor? offsets, Tensor(a!) out) -> ()");
  m.def(
      "attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
      "Tensor query_tiles, Tensor key_tiles, float scale, int window, Tensor? mask, "
      "Tensor(a!) delta, Tensor(b!) dq, Tensor(c!) dk, Tensor(d!) dv) -> ()");
  m.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? key_rows, Tensor query_tiles, float scale, "
      "int window, Tensor(a!)? folded, Tensor(b!) out, Tensor(c!) lse) -> ()");
  m.def(
      "plan_attention(Tensor page_table, Tensor query_starts, Tensor key_counts, int page_size, "
      "int window, int few_queries, int piece_queries, bool fills_gpu, Tensor(a!) counts, "
      "Tensor(b!) pieces, "
      "Tensor(c!) tiles) -> ()");
  m.def(
      "paged_attention(Tensor q, Tensor keys, Tensor values, Tensor? scales, Tensor page_table, "
      "float scale, int window, Tensor counts, Tensor pieces, Tensor tiles, Tensor(a!) arrivals, "
      "Tensor(b!) sums, Tensor(c!) totals, Tensor(d!)? folded, Tensor(e!) out, "
      "Tensor(f!)? lse) -> ()");
  m.def(
      "choose_blocks(Tensor queries, Tensor sequences, Tensor positions, Tensor keys, "
      "Tensor page_table, int spacing, int block, Tensor(a!) scores, Tensor(b!) places, "
      "Tensor(c!) counts) -> ()");
  m.def("round_heads(Tensor k, Tensor v, int dim, Tensor(a!) out) -> ()");
  m.def(
      "store_heads(Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor(c!) scales, "
      "Tensor slots) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(_fp8lora, CUDA, m) {
  m.impl("sum_rows", TORCH_BOX(&sum_rows_op));
  m.impl("attention_backward", TORCH_BOX(&attention_backward_op));
  m.impl("attention", TORCH_BOX(&attention_op));
  m.impl("plan_attention", TORCH_BOX(&plan_attention_op));
  m.impl("paged_attention", TORCH_BOX(&paged_attention_op));
  m.impl("choose_blocks", TORCH_BOX(&choose_blocks_op));
  m.impl("round_heads", TORCH_BOX(&round_heads_op));
  m.impl("store_heads", TORCH_BOX(&store_heads_op));
}

}  // namespace fp8lora
