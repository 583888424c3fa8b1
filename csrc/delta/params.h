// What the host hands to a delta net's kernels. `ops/delta/` defines what each one computes.
#pragma once

#include <type_traits>

#include "../common.h"
#include "../quant/params.h"

namespace fp8lora {

// Rows or pages that are `pitch` bytes apart.
template <class T>
struct Strided {
  T* data;
  int64_t pitch;

  __host__ __device__ T* operator[](int64_t row) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(data) + row * pitch);
  }
};

// The next `rows` tokens of a sequence that has had `position`. They are rows `first` onwards.
struct Sequence {
  int first, rows, position;
  int source, destination;  // the pages of its past, before and after. No destination is -1.
  int index;                // for a backward: it counts the sequences, in the order of their rows
};

// Over the first `channels` columns of x.
struct Convolution {
  static constexpr int kTaps = 4;

  const bf16* x;       // [tokens, width], with rows `pitch` elements apart
  const bf16* weight;  // [channels, kTaps]
  const int* sources;  // [tokens, kTaps]: the token that each tap reads, or -1
  int width, pitch, channels;
};

// `sources` inverted. Those who read token t through tap j start at offsets[t * kTaps + j].
struct Readers {
  const int *tokens, *offsets;
};

// A gradient that is the sum of a few terms, [tokens, terms, channels].
struct Terms {
  const bf16* data;
  int count;
};

// The result; or with its gradient `dy`, the `d_sums` that the backward needs.
void convolve(const Convolution& c, Terms dy, const Matrix& y, cudaStream_t stream);
// With no `sources`: a sequence's page of `windows` is a ring of its last `ring_rows` inputs.
void convolve_pages(const Convolution& c, const Sequence* sequences, int count, int most_rows,
                    Strided<bf16> windows, int ring_rows, bf16* y, cudaStream_t stream);
// `d_rest` is the gradient of x's other columns.
void convolve_backward(const Convolution& c, Readers readers, const bf16* d_sums,
                       const bf16* d_rest, bf16* dx, const Rows& rows, cudaStream_t stream);

namespace delta {

constexpr int kChunk = 16;  // tokens
constexpr int kDim = 128;   // of a key head and of a value head

struct alignas(4) Logits {
  bf16 decay, strength;
};

// What a page keeps of a head of a token, until its chunk is closed.
struct alignas(16) OpenRow {
  bf16 k[kDim], v[kDim];
  Logits logits;
  bf16 parity;  // in a page's first row: of the number of chunks that its state has taken in
};

struct Rule {
  Strided<const bf16> q, k, v;          // [tokens, heads * kDim]; q and k have the key heads
  Strided<const bf16> decay, strength;  // [tokens, heads]: logits
  const bf16 *log_rate, *decay_bias;    // [heads]
  const Sequence* sequences;
  int sequence_count, heads, heads_per_key;
  int drafts;             // So many of a step's last rows may be taken back, but never its first.
  Strided<float> states;  // [pages, heads, kDim * kDim], at a boundary before those
  Strided<OpenRow> open_rows;  // [pages, heads, kChunk + drafts]: the tokens since then
  bf16* images;                // [tokens / kChunk + 2 * sequences, heads, kDim * kDim]
};

// Each has a row for a token, with all the value heads. After those, each sequence has kChunk spare
// rows, for the tokens of others that it redoes. A row of dq or dk is [heads_per_key, key heads].
struct Gradients {
  bf16 *dq, *dk, *dv;
  float *d_log_decay, *d_log_strength;
  int tokens;
  const float* d_ends;  // of each destination's state
  float* d_starts;      // of each sequence's first, if wanted
};

struct Output {
  Strided<bf16> rows;
  // If not 0, the sequences are in the order of their rows, and the other rows get zeros.
  int padded_tokens;
};

// Given `images`, it writes each chunk's first state there for the backward. `out` may then be
// null.
void forward(const Rule& rule, const Output& out, int most_rows, cudaStream_t stream);
void backward(const Rule& rule, Strided<const bf16> d_out, const Gradients& gradients,
              cudaStream_t stream);

}  // namespace delta
}  // namespace fp8lora
