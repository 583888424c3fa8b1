// Lists a step's work, once for all the layers that share a page table. It runs on the device, so
// that a CUDA graph follows the sequences' lengths.
//
// Block s lists the pieces of span s. Sequences that have the span's last page in common have all
// its keys in common, and are put into one piece as far as it has room.
#include "../params.h"

namespace fp8lora::attention {
namespace {

constexpr int kThreads = 256;
constexpr int kUnshared = -1;

struct Sequence {
  int first_token, queries, keys, key_zero;

  __device__ Sequence(const Plan& p, int index)
      : first_token(p.query_starts[index]),
        queries(p.query_starts[index + 1] - first_token),
        keys(p.key_counts[index]),
        key_zero(index * p.table_stride * p.page_size) {}

  __device__ int position(int query) const { return keys - queries + query; }
  __device__ bool decodes(const Plan& p) const { return queries > 0 && queries <= p.few_queries; }
  __device__ bool stays_whole(const Plan& p) const { return p.fills_gpu && keys <= 2 * kSpan; }
};

__device__ int first_seen(const Plan& p, int position) { return max(0, position + 1 - p.window); }

// The page that stands for the span, if each of the sequence's queries sees all of it.
__device__ int shared_page(const Plan& p, int index, int first) {
  const Sequence sequence(p, index);
  const int last = first + kSpan - 1;
  const bool sees_all = sequence.decodes(p) && !sequence.stays_whole(p) &&
                        sequence.position(0) >= last && first_seen(p, sequence.keys - 1) <= first;
  return sees_all ? p.page_table[index * p.table_stride + last / p.page_size] : kUnshared;
}

__device__ void add_queries(const Plan& p, int index, Piece& piece, int& count) {
  const Sequence sequence(p, index);
  for (int query = 0; query < sequence.queries; ++query) {
    piece.queries[count++] = {sequence.first_token + query, max(-1, sequence.position(query)),
                              index * p.few_queries + query};
  }
}

__device__ void list_piece(const Plan& p, int index, int span_first, const int* pages) {
  const Sequence sequence(p, index);
  const int first = max(span_first, first_seen(p, sequence.position(0)));
  int end = min(span_first + kSpan, sequence.keys);
  if (sequence.stays_whole(p)) end = span_first == 0 ? sequence.keys : 0;
  // Padding has no keys, and gets its zeros from an empty piece.
  const bool is_padding = sequence.keys == 0 && span_first == 0;
  if (!sequence.decodes(p) || (first >= end && !is_padding)) return;

  const int page = pages[index], room = page == kUnshared ? 1 : p.piece_queries / p.few_queries;
  int earlier = 0;
  for (int other = 0; other < index && room > 1; ++other) earlier += pages[other] == page;
  if (earlier % room != 0) return;

  const bool is_short = end - first < kSpan;
  const int listed = atomicAdd(is_short ? &p.counts->short_pieces : &p.counts->pieces, 1);
  Piece& piece = p.pieces[is_short ? p.most_pieces - 1 - listed : listed];
  int count = 0;
  for (int other = index, taken = 0; other < p.sequences && taken < room; ++other) {
    if (pages[other] != page) continue;
    add_queries(p, other, piece, count);
    ++taken;
  }
  piece.key_zero = sequence.key_zero;
  piece.first = first;
  piece.end = end;
  piece.count = count;
}

__device__ void list_tiles(const Plan& p, int index) {
  const Sequence sequence(p, index);
  if (sequence.queries <= p.few_queries) return;
  const int count = ceil_div(sequence.queries, kTileRows);
  Tile* tiles = p.tiles + atomicAdd(&p.counts->tiles, count);
  for (int i = 0; i < count; ++i) {
    tiles[count - 1 - i] = {sequence.first_token + i * kTileRows,
                            sequence.first_token + sequence.queries, sequence.key_zero,
                            sequence.key_zero + sequence.keys};
  }
}

__global__ void __launch_bounds__(kThreads) fp8lora_plan_attention(const Plan p) {
  extern __shared__ int pages[];
  const int first = blockIdx.x * kSpan;
  for (int i = threadIdx.x; i < p.sequences; i += kThreads) pages[i] = shared_page(p, i, first);
  __syncthreads();
  for (int i = threadIdx.x; i < p.sequences; i += kThreads) {
    list_piece(p, i, first, pages);
    if (first == 0) list_tiles(p, i);
  }
  if (first == 0 && threadIdx.x == 0) p.counts->tokens = p.query_starts[p.sequences];
  __threadfence();  // `decode` reads the plan without waiting for this kernel's memory
}

}  // namespace

void plan(const Plan& p, cudaStream_t stream) {
  fp8lora_plan_attention<<<p.spans, kThreads, p.sequences * sizeof(int), stream>>>(p);
  check_cuda(cudaGetLastError(), "launching attention's plan");
}

}  // namespace fp8lora::attention
