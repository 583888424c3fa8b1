// Q/K RMSNorm + rotary, and its backward + quantize. A head lies across dim / 8 adjacent lanes,
// and a thread keeps its place within the head from one vector to the next.
#include "../quant/row_kernel.cuh"
#include "params.h"

namespace fp8lora {
namespace {

class HeadLane {
 public:
  __device__ explicit HeadLane(const Rotary& r)
      : r_(r), lanes_(r.dim / kVector), offset_(threadIdx.x % lanes_ * kVector) {
    const int64_t position = blockIdx.x % r.positions;
    cos = load(r.cos + position * r.dim + offset_);
    sin = load(r.sin + position * r.dim + offset_);
  }

  __device__ int offset() const { return offset_; }

  __device__ const bf16* norm_weight(int column) const {
    const bf16* weight = column < r_.q_heads * r_.dim ? r_.q_weight : r_.k_weight;
    return weight ? weight + offset_ : nullptr;
  }

  template <class F>
  __device__ __forceinline__ float mean(F&& f) const {
    float sum = 0.f;
    CUTE_UNROLL
    for (int i = 0; i < kVector; ++i) sum += f(i);
    return reduce_lanes(sum, lanes_, Sum()) * (1.f / r_.dim);
  }

  __device__ __forceinline__ float inverse_rms(const Vector<bf16>& x) const {
    return rsqrtf(mean([&](int i) { return x[i] * x[i]; }) + r_.eps);
  }

  // One element of (first half, second half) -> (-second half, first half).
  __device__ __forceinline__ float quarter_turn(float value) const {
    const float partner = __shfl_xor_sync(~0u, value, lanes_ / 2);
    return offset_ < r_.dim / 2 ? -partner : partner;
  }

  Vector<bf16> cos, sin;

 private:
  const Rotary& r_;
  const int lanes_, offset_;
};

// Where this block's token lies in a cache, if there is one.
class CacheSlot {
 public:
  __device__ CacheSlot(const Cache& cache, int dim) : head_stride_(cache.head_stride), dim_(dim) {
    if (const int slot = cache.keys ? cache.slots[blockIdx.x] : -1; slot >= 0) {
      start_ =
          slot / cache.page_size * cache.page_stride + slot % cache.page_size * cache.token_stride;
    }
  }

  __device__ __forceinline__ void write(bf16* to, int column, const Vector<bf16>& vector) const {
    if (start_ < 0) return;
    store(to + start_ + (column >> __ffs(dim_) - 1) * head_stride_ + (column & dim_ - 1), vector);
  }

 private:
  int64_t start_ = -1;
  const int64_t head_stride_;
  const int dim_;
};

__device__ __forceinline__ Vector<bf16> load_or_ones(const bf16* weight) {
  return weight ? load(weight) : generate<bf16>([](int) { return 1.f; });
}

__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_norm_rotary(Rows rows, Rotary r, bf16* q, bf16* k, Cache cache) {
  if (blockIdx.x == 0) {
    if (r.q_weight) prefetch_vector(r.q_weight, r.dim);
    if (r.k_weight) prefetch_vector(r.k_weight, r.dim);
  }
  // In this order, so that attention's blocks spread over the multiprocessors that the GEMM held.
  await_previous_kernel();
  start_next_kernel();
  const HeadLane lane(r);
  const CacheSlot slot(cache, r.dim);
  const int q_width = r.q_heads * r.dim, k_width = r.k_heads * r.dim;
  const bf16* qkv = row_of(r.qkv, q_width + 2 * k_width);
  for_each_vector<4>(
      rows.width, [&](int column) { return load(qkv + column); },
      [&](int column, const Vector<bf16>& x) {
        const bf16* norm = lane.norm_weight(column);
        const Vector<bf16> weight = load_or_ones(norm);
        const float inverse_rms = lane.inverse_rms(x);
        const auto rotated = generate<bf16>([&](int i) {
          const float normed = x[i] * (norm ? inverse_rms : 1.f) * weight[i];
          return normed * lane.cos[i] + lane.quarter_turn(normed) * lane.sin[i];
        });
        if (column < q_width) {
          store(row_of(q, q_width) + column, rotated);
        } else if (column < q_width + k_width) {
          if (k) store(row_of(k, k_width) + column - q_width, rotated);
          slot.write(cache.keys, column - q_width, rotated);
        } else if (column < rows.width) {
          slot.write(cache.values, column - q_width - k_width, x);
        }
      });
}

__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_norm_rotary_backward(Rows rows, Rotary r, Heads dq, Heads dk, Heads dv, int length,
                                 bf16* dx) {
  struct Inputs {
    Vector<bf16> dy, x;
  };
  await_inputs();
  const HeadLane lane(r);
  const int rotated_width = (r.q_heads + r.k_heads) * r.dim, log_dim = __ffs(r.dim) - 1;
  const int batch = blockIdx.x / length, token = blockIdx.x % length;
  auto head_of = [&](const Heads& heads, int head) {
    return heads.data + batch * heads.batch_stride + token * heads.token_stride +
           head * heads.head_stride;
  };
  auto fetch = [&](int column) {
    const int head = column >> log_dim, k_head = head - r.q_heads, v_head = k_head - r.k_heads;
    const bf16* dy = k_head < 0   ? head_of(dq, head)
                     : v_head < 0 ? head_of(dk, k_head)
                                  : head_of(dv, v_head);
    const bool is_normed = v_head < 0 && lane.norm_weight(column);
    return Inputs{load(dy + lane.offset()),
                  is_normed ? load(row_of(r.qkv, rows.width) + column) : Vector<bf16>{}};
  };

  RowQuantizer<> quantizer(rows);
  for_each_vector<2>(rows.width, fetch, [&](int column, const Inputs& in) {
    const bf16* norm = lane.norm_weight(column);
    const Vector<bf16> weight = load_or_ones(norm);
    const auto d_normed = generate<float>([&](int i) {
      return (in.dy[i] * lane.cos[i] - lane.quarter_turn(in.dy[i] * lane.sin[i])) * weight[i];
    });
    const float inverse_rms = lane.inverse_rms(in.x);
    const float along_x =
        lane.mean([&](int i) { return d_normed[i] * in.x[i]; }) * inverse_rms * inverse_rms;
    const auto gradient = generate<bf16>([&](int i) {
      if (column >= rotated_width) return in.dy[i];
      return norm ? inverse_rms * (d_normed[i] - in.x[i] * along_x) : d_normed[i];
    });
    quantizer.write(dx, column, gradient);
  });
  quantizer.finish();
}

}  // namespace

void norm_rotary(const Rotary& r, int tokens, bf16* q, bf16* k, const Cache& cache,
                 cudaStream_t stream) {
  const Rows rows{tokens, (r.q_heads + (cache.keys ? 2 : 1) * r.k_heads) * r.dim};
  launch_rows(fp8lora_norm_rotary, rows, stream, r, q, k, cache);
}

void norm_rotary_backward(const Rotary& r, Heads dq, Heads dk, Heads dv, int length, bf16* dx,
                          const Rows& rows, cudaStream_t stream) {
  launch_rows(fp8lora_norm_rotary_backward, rows, stream, r, dq, dk, dv, length, dx);
}

}  // namespace fp8lora
