// Q/K RMSNorm + rotary, and its backward + quantize.
#include "head_lane.cuh"
#include "params.h"

namespace fp8lora {
namespace {

// Of the values that share a norm: the mean of x * x, and for the backward of d_normed * x.
struct Moments {
  float square, along_x;
};

// Heads are counted through the queries, the keys and the values, and gates are not counted.
class RotaryLane : public HeadLane {
 public:
  __device__ explicit RotaryLane(const Rotary& r)
      : HeadLane(r.dim), r_(r), is_first_half_(offset < r.turned / 2) {
    const int64_t position = own_token() % r.positions;
    const int half = r.turned / 2 / kVector;
    partner_ = threadIdx.x % 32;
    cos_ = generate<bf16>([](int) { return 1.f; });
    if (offset < r.turned) {
      partner_ += is_first_half_ ? half : -half;
      cos_ = load(r.cos + position * r.turned + offset);
      sin_ = load(r.sin + position * r.turned + offset);
    }
    query_scale_ = r.query_scale ? __bfloat162float(r.query_scale[position]) : 1.f;
  }

  __device__ __forceinline__ bool is_query(int head) const { return head < r_.q_heads; }
  __device__ __forceinline__ bool is_value(int head) const {
    return head >= r_.q_heads + r_.k_heads;
  }
  __device__ __forceinline__ bool is_normed(int head) const {
    return !is_value(head) && (is_query(head) ? r_.q_weight : r_.k_weight);
  }
  __device__ __forceinline__ float scale(int head) const {
    return is_query(head) ? query_scale_ : 1.f;
  }

  // Its place in `qkv`, where a gate may follow each query.
  __device__ __forceinline__ int qkv_column(int head) const {
    return column(r_.has_gates ? head + min(head, r_.q_heads) : head);
  }

  __device__ __forceinline__ Vector<bf16> input(int head) const {
    const int heads = (1 + r_.has_gates) * r_.q_heads + 2 * r_.k_heads;
    return load(row_of(r_.qkv, heads * dim) + qkv_column(head));
  }

  template <bool spans_heads>
  __device__ __forceinline__ Vector<float> weight(int head) const {
    if (!is_normed(head) || !is_real()) return generate<float>([](int) { return 1.f; });
    const int own = !spans_heads ? 0 : is_query(head) ? head : head - r_.q_heads;
    const Vector<bf16> stored = load((is_query(head) ? r_.q_weight : r_.k_weight) + column(own));
    return generate<float>([&](int i) { return stored[i] + r_.weight_offset; });
  }

  __device__ __forceinline__ float turn(float x, int i) const {
    return x * cos_[i] + quarter_turn(x) * sin_[i];
  }
  __device__ __forceinline__ float turn_back(float dy, int i) const {
    return dy * cos_[i] - quarter_turn(dy * sin_[i]);
  }

 private:
  // One element of (first half, second half) -> (-second half, first half).
  __device__ __forceinline__ float quarter_turn(float value) const {
    const float partner = __shfl_sync(~0u, value, partner_);
    return is_first_half_ ? -partner : partner;
  }

  const Rotary& r_;
  const bool is_first_half_;
  int partner_;
  float query_scale_;
  Vector<bf16> cos_, sin_ = {};
};

// One norm over all the queries, and one over all the keys, take a pass of their own.
struct SpanningMoments {
  Moments queries = {}, keys = {};

  // `terms(head, fetch(head))` is a lane's share of that head's sums.
  template <class Fetch, class Terms>
  __device__ __forceinline__ void measure(const Rotary& r, const RotaryLane& lane, Fetch&& fetch,
                                          Terms&& terms) {
    lane.for_each_head<2>(r.q_heads + r.k_heads, fetch, [&](int head, const auto& fetched) {
      const Moments own = terms(head, fetched);
      auto add_to = [&](Moments& m) { m = {m.square + own.square, m.along_x + own.along_x}; };
      lane.is_query(head) ? add_to(queries) : add_to(keys);
    });
    const float q_width = r.q_heads * r.dim, k_width = r.k_heads * r.dim;
    queries = {reduce_block<0>(queries.square, Sum()) / q_width,
               reduce_block<1>(queries.along_x, Sum()) / q_width};
    keys = {reduce_block<2>(keys.square, Sum()) / k_width,
            reduce_block<3>(keys.along_x, Sum()) / k_width};
  }

  __device__ __forceinline__ Moments of(bool is_query) const { return is_query ? queries : keys; }
};

// Where this block's token lies in a cache, if there is one.
class CacheSlot {
 public:
  __device__ CacheSlot(const Cache& cache, int offset) : head_stride_(cache.head_stride) {
    const int slot = cache.keys && offset < cache.dim ? cache.slots[own_token()] : -1;
    if (slot < 0) return;
    start_ = slot / cache.page_size * cache.page_stride +
             slot % cache.page_size * cache.token_stride + offset;
  }

  __device__ __forceinline__ void write(bf16* to, int head, const Vector<bf16>& vector) const {
    if (start_ >= 0) store(to + start_ + head * head_stride_, vector);
  }

 private:
  int64_t start_ = -1;
  const int64_t head_stride_;
};

template <bool spans_heads>
__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_norm_rotary(Rows rows, Rotary r, bf16* q, bf16* k, Cache cache) {
  if (blockIdx.x == 0) {
    if (r.q_weight) prefetch_vector(r.q_weight, spans_heads ? r.q_heads * r.dim : r.dim);
    if (r.k_weight) prefetch_vector(r.k_weight, spans_heads ? r.k_heads * r.dim : r.dim);
  }
  // In this order, so that attention's blocks spread over the multiprocessors that the GEMM held.
  await_previous_kernel();
  start_next_kernel();
  const RotaryLane lane(r);
  const CacheSlot slot(cache, lane.offset);
  auto fetch = [&](int head) { return lane.input(head); };
  SpanningMoments spanning;
  if constexpr (spans_heads) {
    spanning.measure(r, lane, fetch, [&](int, const Vector<bf16>& x) {
      return Moments{lane.sum([&](int i) { return x[i] * x[i]; })};
    });
  }

  const int heads = r.q_heads + (cache.keys ? 2 : 1) * r.k_heads;
  lane.for_each_head<4>(heads, fetch, [&](int head, const Vector<bf16>& x) {
    const Vector<float> weight = lane.weight<spans_heads>(head);
    const float square = spans_heads ? spanning.of(lane.is_query(head)).square
                                     : lane.mean([&](int i) { return x[i] * x[i]; });
    const float scale = lane.scale(head) * (lane.is_normed(head) ? rsqrtf(square + r.eps) : 1.f);
    const auto y = generate<bf16>([&](int i) { return lane.turn(x[i] * scale * weight[i], i); });
    const int k_head = head - r.q_heads;
    if (lane.is_query(head)) {
      if (lane.is_real()) store(row_of(q, r.q_heads * r.dim) + lane.column(head), y);
    } else if (!lane.is_value(head)) {
      if (k && lane.is_real()) store(row_of(k, r.k_heads * r.dim) + lane.column(k_head), y);
      slot.write(cache.keys, k_head, y);
    } else if (head < heads) {
      slot.write(cache.values, k_head - r.k_heads, x);
    }
  });
}

template <bool spans_heads>
__global__ void __launch_bounds__(kMaxRowThreads, 3)
    fp8lora_norm_rotary_backward(Rows rows, Rotary r, HeadGradients d, bf16* dx) {
  struct Inputs {
    Vector<bf16> dy, x;
  };
  await_inputs();
  const RotaryLane lane(r);
  const int batch = own_token() / d.length, token = own_token() % d.length;
  auto head_of = [&](const Heads& heads, int head) {
    return heads.data + batch * heads.batch_stride + token * heads.token_stride +
           head * heads.head_stride + lane.offset;
  };
  auto fetch = [&](int head) {
    const int k_head = head - r.q_heads, v_head = k_head - r.k_heads;
    const bf16* dy = k_head < 0   ? head_of(d.q, head)
                     : v_head < 0 ? head_of(d.k, k_head)
                                  : head_of(d.v, v_head);
    return Inputs{load(dy), lane.is_normed(head) ? lane.input(head) : Vector<bf16>{}};
  };
  auto before_weight = [&](int head, const Inputs& in) {
    const Vector<float> weight = lane.weight<spans_heads>(head);
    const float scale = lane.scale(head);
    return generate<float>([&](int i) { return lane.turn_back(in.dy[i], i) * scale * weight[i]; });
  };
  SpanningMoments spanning;
  if constexpr (spans_heads) {
    spanning.measure(r, lane, fetch, [&](int head, const Inputs& in) {
      const Vector<float> d_normed = before_weight(head, in);
      return Moments{lane.sum([&](int i) { return in.x[i] * in.x[i]; }),
                     lane.sum([&](int i) { return d_normed[i] * in.x[i]; })};
    });
  }

  RowQuantizer<> quantizer(rows);
  lane.for_each_head<2>(r.q_heads + 2 * r.k_heads, fetch, [&](int head, const Inputs& in) {
    const Vector<float> d_normed = before_weight(head, in);
    const Moments moments = spans_heads
                                ? spanning.of(lane.is_query(head))
                                : Moments{lane.mean([&](int i) { return in.x[i] * in.x[i]; }),
                                          lane.mean([&](int i) { return d_normed[i] * in.x[i]; })};
    const float inverse_rms = lane.is_normed(head) ? rsqrtf(moments.square + r.eps) : 1.f;
    const float along_x = moments.along_x * inverse_rms * inverse_rms;
    const auto gradient =
        generate<bf16>([&](int i) { return inverse_rms * (d_normed[i] - in.x[i] * along_x); });
    quantizer.write(dx, lane.qkv_column(head), lane.is_value(head) ? in.dy : gradient);
  });
  if (r.has_gates) {
    lane.for_each_head<2>(
        r.q_heads, [&](int head) { return load(head_of(d.gates, head)); },
        [&](int head, const Vector<bf16>& dy) {
          if (lane.is_query(head)) quantizer.write(dx, lane.column(2 * head + 1), dy);
        });
  }
  quantizer.finish();
}

}  // namespace

void norm_rotary(const Rotary& r, int tokens, bf16* q, bf16* k, const Cache& cache,
                 cudaStream_t stream) {
  // The width sets the block's size. That orders a sum over heads, so a cache must not change it.
  const Rows rows{tokens, (r.q_heads + (r.spans_heads || cache.keys ? 2 : 1) * r.k_heads) * r.dim};
  launch_rows(r.spans_heads ? fp8lora_norm_rotary<true> : fp8lora_norm_rotary<false>, rows, stream,
              r, q, k, cache);
}

void norm_rotary_backward(const Rotary& r, const HeadGradients& gradients, bf16* dx,
                          const Rows& rows, cudaStream_t stream) {
  launch_rows(
      r.spans_heads ? fp8lora_norm_rotary_backward<true> : fp8lora_norm_rotary_backward<false>,
      rows, stream, r, gradients, dx);
}

}  // namespace fp8lora
