// A delta net's short causal convolution + SiLU, and its backward + quantize. Tables say which
// tokens meet, so no value crosses from one sequence to another.
#include "../elementwise/gate.cuh"
#include "../quant/row_kernel.cuh"
#include "params.h"

namespace fp8lora {
namespace {

constexpr int kTaps = Convolution::kTaps;

// Of eight channels, as they are stored: one channel's taps after another's.
struct Taps {
  Vector<bf16> stored[kTaps];

  __device__ __forceinline__ Taps(const Convolution& c, int column) {
    CUTE_UNROLL
    for (int i = 0; i < kTaps; ++i) stored[i] = load(c.weight + column * kTaps + i * kVector);
  }

  __device__ __forceinline__ float at(int channel, int tap) const {
    return stored[(channel * kTaps + tap) / kVector][(channel * kTaps + tap) % kVector];
  }

  __device__ __forceinline__ float sum(const Vector<bf16> (&x)[kTaps], int channel) const {
    float sum = 0.f;
    CUTE_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) sum += at(channel, tap) * x[tap][channel];
    return sum;
  }
};

struct Window {
  Vector<bf16> x[kTaps];
};

constexpr int kRunThreads = 128, kRun = 8;

// A thread takes eight channels through a run of tokens, so that it loads each input once. With
// `dy`, it writes the gradient of the sums before SiLU instead.
template <bool has_dy>
__global__ void __launch_bounds__(kRunThreads, 4)
    fp8lora_convolve(Convolution c, Terms dy, Matrix y, Divisor column_blocks) {
  await_inputs();
  // Last to first: the GEMM before this kernel went first to last, so its last rows are in L2.
  const uint32_t block = gridDim.x - 1 - blockIdx.x, run = block / column_blocks;
  const int column = ((block - run * column_blocks.value) * kRunThreads + threadIdx.x) * kVector;
  const int first = run * kRun;
  if (column >= c.channels) return;
  auto input = [&](int token) {
    return token >= 0 ? load(c.x + int64_t(token) * c.pitch + column) : Vector<bf16>{};
  };
  Vector<bf16> near[kTaps - 1 + kRun], dys[kRun];
  auto term_of = [&](int i, int term) {
    const int64_t row = int64_t(min(first + i, y.rows - 1)) * dy.count + term;
    return load(dy.data + row * c.channels + column);
  };
  CUTE_UNROLL
  for (int i = 0; has_dy && i < kRun; ++i) dys[i] = term_of(i, 0);
  for (int term = 1; has_dy && term < dy.count; ++term) {
    CUTE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const Vector<bf16> more = term_of(i, term);
      dys[i] = generate<bf16>([&](int j) { return dys[i][j] + more[j]; });
    }
  }
  CUTE_UNROLL
  for (int i = 0; i < kTaps - 1 + kRun; ++i)
    near[i] = input(min(first + i - (kTaps - 1), y.rows - 1));
  const Taps taps(c, column);
  CUTE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const int token = first + i;
    if (token >= y.rows) return;
    const int4 found = __ldg(reinterpret_cast<const int4*>(c.sources) + token);
    const int sources[kTaps] = {found.x, found.y, found.z, found.w};
    Window window;
    CUTE_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {  // Only a segment's first tokens read others.
      const bool is_near = sources[tap] == token + tap - (kTaps - 1);
      window.x[tap] = is_near ? near[i + tap] : input(sources[tap]);
    }
    store(reinterpret_cast<bf16*>(vector_at(y, token, column)), generate<bf16>([&](int j) {
            const float sum = taps.sum(window.x, j);
            return has_dy ? dys[i][j] * slope(Activation{}, sum, sigmoid(sum)) : sum * sigmoid(sum);
          }));
  }
}

constexpr int kPageThreads = 128, kSliceRows = 32;

// A thread takes eight channels through a slice of one sequence's rows. Only the first slice
// reaches back to the window, so it can replace that too.
__global__ void __launch_bounds__(kPageThreads)
    fp8lora_convolve_pages(Convolution c, const Sequence* sequences, Strided<bf16> windows,
                           int ring_rows, bf16* y) {
  await_inputs();
  const Sequence own = sequences[blockIdx.y];
  const int column = (blockIdx.z * kPageThreads + threadIdx.x) * kVector;
  const int first = blockIdx.x * kSliceRows, end = min(own.rows, first + kSliceRows);
  if (column >= c.channels || first >= end) return;
  auto in_window = [&](int row) {
    return windows[own.destination] + (own.position + row) % ring_rows * c.channels + column;
  };
  auto input = [&](int row) {
    if (row >= 0) return load(c.x + int64_t(own.first + row) * c.pitch + column);
    return own.position + row >= 0 ? load(in_window(row)) : Vector<bf16>{};
  };
  const Taps taps(c, column);
  Vector<bf16> x[kTaps];
  CUTE_UNROLL
  for (int tap = 1; tap < kTaps; ++tap) x[tap] = input(first + tap - kTaps);
  for (int row = first; row < end; ++row) {
    CUTE_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) x[tap] = tap < kTaps - 1 ? x[tap + 1] : input(row);
    store(y + int64_t(own.first + row) * c.channels + column, generate<bf16>([&](int i) {
            const float sum = taps.sum(x, i);
            return sum * sigmoid(sum);
          }));
  }
  if (first > 0) return;
  for (int row = max(0, own.rows - ring_rows); row < own.rows; ++row) {
    store(in_window(row), input(row));
  }
}

__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_convolve_backward(Rows rows, Convolution c, Readers readers, const bf16* d_sums,
                              const bf16* d_rest, bf16* dx) {
  await_inputs();
  RowQuantizer<> quantizer(rows);
  const int* bounds = readers.offsets + int64_t(own_token()) * kTaps;
  auto gather = [&](int column) {
    const Taps taps(c, column);
    float sums[kVector] = {};
    // Only the tokens at a shared prompt's end have more than one reader through a tap.
    for (int round = 0, is_left = true; is_left; ++round) {
      Window window = {};
      is_left = false;
      CUTE_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const int entry = bounds[tap] + round;
        if (entry >= bounds[tap + 1]) continue;
        window.x[tap] = load(d_sums + int64_t(readers.tokens[entry]) * c.channels + column);
        is_left |= entry + 1 < bounds[tap + 1];
      }
      CUTE_UNROLL
      for (int i = 0; i < kVector * kTaps; ++i) {
        sums[i / kTaps] += taps.at(i / kTaps, i % kTaps) * window.x[i % kTaps][i / kTaps];
      }
    }
    return generate<bf16>([&](int i) { return sums[i]; });
  };
  auto fetch = [&](int column) {
    if (column < c.channels) return gather(column);
    return load(row_of(d_rest, c.width - c.channels) + column - c.channels);
  };
  for_each_vector<1>(c.width, fetch, [&](int column, const Vector<bf16>& gradient) {
    quantizer.write(dx, column, gradient);
  });
  quantizer.finish();
}

}  // namespace

void convolve(const Convolution& c, Terms dy, const Matrix& y, cudaStream_t stream) {
  if (y.rows == 0) return;
  const unsigned across = ceil_div(c.channels, kRunThreads * kVector);
  launch_early(
      "launching a convolution", dy.data ? fp8lora_convolve<true> : fp8lora_convolve<false>,
      Grid{dim3(ceil_div(y.rows, kRun) * across), kRunThreads}, stream, c, dy, y, Divisor(across));
}

void convolve_pages(const Convolution& c, const Sequence* sequences, int count, int most_rows,
                    Strided<bf16> windows, int ring_rows, bf16* y, cudaStream_t stream) {
  const dim3 blocks(ceil_div(most_rows, kSliceRows), count,
                    ceil_div(c.channels, kPageThreads * kVector));
  Grid grid{blocks, kPageThreads};
  grid.has_few_tokens = count * int64_t(most_rows) <= kFewTokens;
  launch_early("launching a convolution", fp8lora_convolve_pages, grid, stream, c, sequences,
               windows, ring_rows, y);
}

void convolve_backward(const Convolution& c, Readers readers, const bf16* d_sums,
                       const bf16* d_rest, bf16* dx, const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_convolve_backward, rows, stream, c, readers, d_sums, d_rest, dx);
}

}  // namespace fp8lora
