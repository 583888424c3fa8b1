// Gated residual streams: their norm, their mix into one input, and an update's way back into them.
//
// A token's streams lie side by side in its row. A sum along one of them is a single warp's.
#include "../quant/row_kernel.cuh"
#include "gate.cuh"
#include "params.h"

namespace fp8lora {
namespace {

struct Two {
  Vector<bf16> first, second;
};

template <class Body>
__device__ __forceinline__ void for_warps_streams(Streams streams, Body&& body) {
  for (int stream = threadIdx.x / 32; stream < streams.count; stream += blockDim.x / 32) {
    body(stream);
  }
}

// `body` gets a column of the row, and the same counted from the stream's start.
template <class Body>
__device__ __forceinline__ void along_stream(Streams streams, int stream, Body&& body) {
#pragma unroll 2
  for (int inner = kVector * (threadIdx.x % 32); inner < streams.hidden; inner += kVector * 32) {
    body(stream * streams.hidden + inner, inner);
  }
}

// The sum over a token's streams of `term(stream)`, a vector of fp32.
template <class Term>
__device__ __forceinline__ Vector<bf16> sum_streams(Streams streams, Term&& term) {
  Vector<float> sum = {};
#pragma unroll 4
  for (int stream = 0; stream < streams.count; ++stream) {
    const Vector<float> own = term(stream);
    sum = generate<float>([&](int i) { return sum[i] + own[i]; });
  }
  return generate<bf16>([&](int i) { return sum[i]; });
}

// How much of an update a stream takes.
__device__ __forceinline__ float share_of(Streams streams, const bf16* logits, int stream) {
  return 2.f * sigmoid(__bfloat162float(row_of(logits, streams.count)[stream]) / streams.count);
}

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_norm_streams(Rows rows, Streams streams, const bf16* x, Norm norm, bf16* y) {
  await_inputs();
  x = row_of(x, rows.width);
  RowQuantizer<> quantizer(rows);
  for_warps_streams(streams, [&](int stream) {
    float squares = 0.f;
    along_stream(streams, stream, [&](int column, int) {
      const Vector<bf16> in = load(x + column);
      CUTE_UNROLL
      for (int i = 0; i < kVector; ++i) squares += in[i] * in[i];
    });
    const float inverse_rms = rsqrtf(reduce_lanes(squares, 32, Sum()) / streams.hidden + norm.eps);
    along_stream(streams, stream, [&](int column, int) {
      const Vector<bf16> in = load(x + column), weight = load(norm.weight + column);
      auto normed = [&](int i) { return in[i] * inverse_rms * (weight[i] + norm.offset); };
      quantizer.write(y, column, generate<bf16>(normed));
    });
  });
  quantizer.finish();
}

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_norm_streams_backward(Rows rows, Streams streams, const bf16* dy, const bf16* d_mixed,
                                  const bf16* gates, const bf16* x, const bf16* d_total, Norm norm,
                                  bf16* dx) {
  await_inputs();
  const int width = rows.width;
  const float fraction = 1.f / streams.count;
  float* kept = RowQuantizer<float>::kept();  // A thread reads only what it wrote.
  for_warps_streams(streams, [&](int stream) {
    float squares = 0.f, along_x = 0.f;
    along_stream(streams, stream, [&](int column, int inner) {
      const Vector<bf16> in = load(row_of(x, width) + column), weight = load(norm.weight + column),
                         through_linears = load(row_of(dy, width) + column),
                         gate = load(row_of(gates, width) + column),
                         through_mix = load(row_of(d_mixed, streams.hidden) + inner);
      const auto d_normed = generate<float>([&](int i) {
        return (through_linears[i] + through_mix[i] * fraction * sigmoid(gate[i])) *
               (weight[i] + norm.offset);
      });
      store(kept + column, d_normed);
      CUTE_UNROLL
      for (int i = 0; i < kVector; ++i) {
        squares += in[i] * in[i];
        along_x += d_normed[i] * in[i];
      }
    });
    const float inverse_rms = rsqrtf(reduce_lanes(squares, 32, Sum()) / streams.hidden + norm.eps);
    along_x = reduce_lanes(along_x, 32, Sum()) / streams.hidden * inverse_rms * inverse_rms;
    along_stream(streams, stream, [&](int column, int) {
      const Vector<bf16> in = load(row_of(x, width) + column),
                         around = load(row_of(d_total, width) + column);
      const Vector<float> d_normed = load(kept + column);
      auto gradient = [&](int i) {
        return inverse_rms * (d_normed[i] - in[i] * along_x) + around[i];
      };
      store(row_of(dx, width) + column, generate<bf16>(gradient));
    });
  });
}

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_mix_streams(Rows rows, Streams streams, const bf16* gates, const bf16* normed,
                        bf16* y) {
  await_inputs();
  const int hidden = streams.hidden, width = streams.count * hidden;
  const float fraction = 1.f / streams.count;
  for (int inner = kVector * threadIdx.x; inner < hidden; inner += kVector * blockDim.x) {
    auto term = [&](int stream) {
      const Vector<bf16> gate = load(row_of(gates, width) + stream * hidden + inner),
                         in = load(row_of(normed, width) + stream * hidden + inner);
      return generate<float>([&](int i) { return fraction * sigmoid(gate[i]) * in[i]; });
    };
    store(row_of(y, hidden) + inner, sum_streams(streams, term));
  }
}

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_mix_streams_backward(Rows rows, Streams streams, const bf16* dy, const bf16* gates,
                                 const bf16* normed, bf16* d_gates) {
  struct Inputs {
    Vector<bf16> dy, gate, normed;
  };
  await_inputs();
  const int width = rows.width;
  const float fraction = 1.f / streams.count;
  RowQuantizer<> quantizer(rows);
  for_each_vector<2>(
      width,
      [&](int column) {
        return Inputs{load(row_of(dy, streams.hidden) + column % streams.hidden),
                      load(row_of(gates, width) + column), load(row_of(normed, width) + column)};
      },
      [&](int column, const Inputs& in) {
        auto gradient = [&](int i) {
          const float open = sigmoid(in.gate[i]);
          return in.dy[i] * fraction * in.normed[i] * open * (1.f - open);
        };
        quantizer.write(d_gates, column, generate<bf16>(gradient));
      });
  quantizer.finish();
}

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_inject(Rows rows, Streams streams, const bf16* x, const bf16* update,
                   const bf16* logits, bf16* y) {
  await_inputs();
  const int width = rows.width;
  for_each_vector<4>(
      width,
      [&](int column) {
        return Two{load(row_of(x, width) + column),
                   load(row_of(update, streams.hidden) + column % streams.hidden)};
      },
      [&](int column, const Two& in) {
        if (column >= width) return;
        const float share = share_of(streams, logits, column / streams.hidden);
        store(row_of(y, width) + column,
              generate<bf16>([&](int i) { return in.first[i] + share * in.second[i]; }));
      });
}

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_inject_backward(Rows rows, Streams streams, const bf16* dy, const bf16* update,
                            const bf16* logits, bf16* d_update, bf16* d_logits) {
  await_inputs();
  const int hidden = streams.hidden;
  dy = row_of(dy, streams.count * hidden);
  for (int inner = kVector * threadIdx.x; inner < hidden; inner += kVector * blockDim.x) {
    auto term = [&](int stream) {
      const Vector<bf16> gradient = load(dy + stream * hidden + inner);
      const float share = share_of(streams, logits, stream);
      return generate<float>([&](int i) { return share * gradient[i]; });
    };
    store(row_of(d_update, hidden) + inner, sum_streams(streams, term));
  }
  for_warps_streams(streams, [&](int stream) {
    float d_share = 0.f;
    along_stream(streams, stream, [&](int column, int inner) {
      const Vector<bf16> gradient = load(dy + column), in = load(row_of(update, hidden) + inner);
      CUTE_UNROLL
      for (int i = 0; i < kVector; ++i) d_share += gradient[i] * in[i];
    });
    d_share = reduce_lanes(d_share, 32, Sum());
    const float share = share_of(streams, logits, stream);
    if (threadIdx.x % 32 == 0) {
      row_of(d_logits, streams.count)[stream] =
          __float2bfloat16(d_share * share * (1.f - 0.5f * share) / streams.count);
    }
  });
}

}  // namespace

void norm_streams(Streams streams, const bf16* x, Norm norm, bf16* y, const Rows& rows,
                  cudaStream_t stream) {
  launch_warps(fp8lora_norm_streams, rows, streams.count, stream, streams, x, norm, y);
}

void norm_streams_backward(Streams streams, const bf16* dy, const bf16* d_mixed, const bf16* gates,
                           const bf16* x, const bf16* d_total, Norm norm, bf16* dx,
                           const Rows& rows, cudaStream_t stream) {
  launch_warps<float>(fp8lora_norm_streams_backward, rows, streams.count, stream, streams, dy,
                      d_mixed, gates, x, d_total, norm, dx);
}

void mix_streams(Streams streams, const bf16* gates, const bf16* normed, bf16* y, const Rows& rows,
                 cudaStream_t stream) {
  launch_warps(fp8lora_mix_streams, rows, streams.count, stream, streams, gates, normed, y);
}

void mix_streams_backward(Streams streams, const bf16* dy, const bf16* gates, const bf16* normed,
                          bf16* d_gates, const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_mix_streams_backward, rows, stream, streams, dy, gates, normed, d_gates);
}

void inject(Streams streams, const bf16* x, const bf16* update, const bf16* logits, bf16* y,
            const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_inject, rows, stream, streams, x, update, logits, y);
}

void inject_backward(Streams streams, const bf16* dy, const bf16* update, const bf16* logits,
                     bf16* d_update, bf16* d_logits, const Rows& rows, cudaStream_t stream) {
  launch_warps(fp8lora_inject_backward, rows, streams.count, stream, streams, dy, update, logits,
               d_update, d_logits);
}

}  // namespace fp8lora
