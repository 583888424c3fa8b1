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
};

struct Window {
  Vector<bf16> x[kTaps], dy;
};

// With `dy`, it writes the gradient of the sums before SiLU instead.
__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_convolve(Rows rows, Convolution c, const bf16* dy, bf16* y, int y_pitch) {
  await_inputs();
  const int4 found = reinterpret_cast<const int4*>(c.sources)[own_token()];
  const int sources[kTaps] = {found.x, found.y, found.z, found.w};
  auto fetch = [&](int column) {
    Window window = {};
    CUTE_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) {
      if (sources[tap] >= 0) window.x[tap] = load(c.x + int64_t(sources[tap]) * c.pitch + column);
    }
    if (dy) window.dy = load(row_of(dy, c.channels) + column);
    return window;
  };
  for_each_vector<2>(c.channels, fetch, [&](int column, const Window& window) {
    if (column >= c.channels) return;
    const Taps taps(c, column);
    const auto result = generate<bf16>([&](int i) {
      float sum = 0.f;
      CUTE_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) sum += taps.at(i, tap) * window.x[tap][i];
      return dy ? window.dy[i] * slope(Activation{}, sum, sigmoid(sum)) : sum * sigmoid(sum);
    });
    store(row_of(y, y_pitch) + column, result);
  });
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

void convolve(const Convolution& c, const bf16* dy, const Matrix& y, cudaStream_t stream) {
  launch_rows(fp8lora_convolve, Rows{y.rows, c.channels}, stream, c, dy, static_cast<bf16*>(y.data),
              int(y.pitch / sizeof(bf16)));
}

void convolve_backward(const Convolution& c, Readers readers, const bf16* d_sums,
                       const bf16* d_rest, bf16* dx, const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_convolve_backward, rows, stream, c, readers, d_sums, d_rest, dx);
}

}  // namespace fp8lora
