// Residual + RMSNorm + quantize, and its backward.
#include "../quant/row_kernel.cuh"
#include "params.h"

namespace fp8lora {
namespace {

struct Two {
  Vector<bf16> first, second;
};

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_rms_norm(Rows rows, const bf16* x, const bf16* residual, Norm norm, bf16* total,
                     bf16* y) {
  const int width = rows.width;
  if (blockIdx.x == 0) prefetch_vector(norm.weight, width);
  await_inputs();
  RowQuantizer<> quantizer(rows);
  bf16* kept = quantizer.kept();  // holds the input until the result takes its place

  float squares = 0.f;
  for_each_vector<4>(
      width,
      [&](int column) {
        return Two{load(row_of(x, width) + column),
                   residual ? load(row_of(residual, width) + column) : Vector<bf16>{}};
      },
      [&](int column, const Two& in) {
        if (column >= width) return;
        const auto sum = generate<bf16>([&](int i) { return in.first[i] + in.second[i]; });
        if (residual) store(row_of(total, width) + column, sum);
        store(kept + column, sum);
        CUTE_UNROLL
        for (int i = 0; i < kVector; ++i) squares += sum[i] * sum[i];
      });
  const float inverse_rms = rsqrtf(reduce_block<0>(squares, Sum()) / width + norm.eps);

  for_each_vector<4>(
      width, [&](int column) { return Two{load(kept + column), load(norm.weight + column)}; },
      [&](int column, const Two& in) {
        auto normed = [&](int i) {
          return in.first[i] * inverse_rms * (in.second[i] + norm.offset);
        };
        quantizer.write(y, column, generate<bf16>(normed));
      });
  quantizer.finish();
}

__global__ void __launch_bounds__(kMaxRowThreads, 4)
    fp8lora_rms_norm_backward(Rows rows, const bf16* dy, const bf16* x, const bf16* d_total,
                              Norm norm, bf16* dx) {
  struct Inputs {
    Vector<bf16> dy, x, weight, d_total;
  };
  await_inputs();
  const int width = rows.width;
  auto fetch = [&](int column) {
    return Inputs{load(row_of(dy, width) + column), load(row_of(x, width) + column),
                  load(norm.weight + column),
                  d_total ? load(row_of(d_total, width) + column) : Vector<bf16>{}};
  };
  auto d_normed = [&](const Inputs& in, int i) { return in.dy[i] * (in.weight[i] + norm.offset); };

  float squares = 0.f, along_x = 0.f;
  for_each_vector<2>(width, fetch, [&](int, const Inputs& in) {
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) {
      squares += in.x[i] * in.x[i];
      along_x += d_normed(in, i) * in.x[i];
    }
  });
  const float inverse_rms = rsqrtf(reduce_block<0>(squares, Sum()) / width + norm.eps);
  along_x = reduce_block<1>(along_x, Sum()) / width * inverse_rms * inverse_rms;

  RowQuantizer<> quantizer(rows);
  for_each_vector<2>(width, fetch, [&](int column, const Inputs& in) {
    auto gradient = [&](int i) {
      return inverse_rms * (d_normed(in, i) - in.x[i] * along_x) + in.d_total[i];
    };
    quantizer.write(dx, column, generate<bf16>(gradient));
  });
  quantizer.finish();
}

}  // namespace

void rms_norm(const bf16* x, const bf16* residual, Norm norm, bf16* total, bf16* y,
              const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_rms_norm, rows, stream, x, residual, norm, total, y);
}

void rms_norm_backward(const bf16* dy, const bf16* x, const bf16* d_total, Norm norm, bf16* dx,
                       const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_rms_norm_backward, rows, stream, dy, x, d_total, norm, dx);
}

}  // namespace fp8lora
