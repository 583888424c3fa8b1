// Q/K RMSNorm + rotary, and its backward + quantize. A thread block takes a token, and each warp a
// share of its heads, all of one role, so that no branch or weight changes from head to head.
#include "head_lane.cuh"
#include "params.h"

namespace fp8lora {
namespace {

constexpr int kRounds = 4;  // vectors of a share that each thread holds

enum Role { kQuery, kKey, kValue, kGate };

template <int lanes>
class Share : public HeadLane<lanes> {
 public:
  static constexpr int kHeads = kRounds * HeadLane<lanes>::kHeadsInWarp;

  // Of the roles up to `last`.
  __host__ __device__ static int count(const Rotary& r, Role last) {
    const int queries = ceil_div(r.q_heads, kHeads), keys = ceil_div(r.k_heads, kHeads);
    return queries * (last == kGate ? 2 : 1) + keys * (last == kKey ? 1 : 2);
  }

  __device__ __forceinline__ Share(const Rotary& r, int index) : HeadLane<lanes>{r.dim} {
    const int queries = ceil_div(r.q_heads, kHeads), keys = ceil_div(r.k_heads, kHeads);
    role = Role((index >= queries) + (index >= queries + keys) + (index >= queries + 2 * keys));
    index -= role == kQuery ? 0 : queries + (role - 1) * keys;
    first_ = index * kHeads + threadIdx.x % 32 / lanes;
    const bool is_like_query = role == kQuery || role == kGate;
    heads = is_like_query ? r.q_heads : r.k_heads;
    // In `qkv`, a gate may follow each query.
    const int q_step = 1 + r.has_gates;
    qkv_step_ = is_like_query ? q_step : 1;
    qkv_first_ = is_like_query ? role == kGate : q_step * r.q_heads + (role - 1) * r.k_heads;
    qkv_ = row_of(r.qkv, (q_step * r.q_heads + 2 * r.k_heads) * r.dim);
    norm_weight = role == kQuery ? r.q_weight : role == kKey ? r.k_weight : nullptr;
  }

  // Among those of its role.
  __device__ __forceinline__ int head(int round) const {
    return first_ + round * HeadLane<lanes>::kHeadsInWarp;
  }
  __device__ __forceinline__ bool holds(int round) const {
    return head(round) < heads && this->is_real();
  }
  __device__ __forceinline__ int qkv_column(int round) const {
    return (qkv_first_ + qkv_step_ * head(round)) * this->dim + this->offset;
  }
  __device__ __forceinline__ Vector<bf16> input(int round) const {
    return holds(round) ? load(qkv_ + qkv_column(round)) : Vector<bf16>{};
  }

  Role role;
  int heads;
  const bf16* norm_weight;

 private:
  int first_, qkv_first_, qkv_step_;
  const bf16* qkv_;
};

template <int lanes, class Body>
__device__ __forceinline__ void for_each_share(const Rotary& r, Role last, Body&& body) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so the compiler knows it is uniform
  for (int index = warp; index < Share<lanes>::count(r, last); index += blockDim.x / 32) {
    body(Share<lanes>(r, index));
  }
}

// The norm's weight, the rotary and the query's scale, as one linear map: a value times `own_`,
// plus its partner in the other half of the head times `others_`.
template <int lanes, bool is_backward>
class Turn {
 public:
  __device__ __forceinline__ Turn(const Rotary& r, const Share<lanes>& share)
      : r_(r), share_(share) {
    const int position = own_token() % r.positions, half = r.turned / 2;
    const int step = share.offset >= r.turned ? 0 : share.offset < half ? half : -half;
    partner_ = threadIdx.x % 32 + step / kVector;
    const bool is_scaled = r.query_scale && share.role == kQuery;
    scale_ = is_scaled ? __bfloat162float(r.query_scale[position]) : 1.f;
    sine_scale_ = (step > 0) == is_backward ? scale_ : -scale_;
    cos_ = generate<bf16>([](int) { return 1.f; });
    if (step) {
      const int64_t at = int64_t(position) * r.turned + share.offset;
      cos_ = load(r.cos + at);
      sin_ = load(r.sin + at + (is_backward ? step : 0));
    }
  }

  // Takes the weight of one head, of those that a norm spans.
  __device__ __forceinline__ void weigh(int head) {
    const bool has_weight = share_.norm_weight && head < share_.heads && share_.is_real();
    const auto weight =
        has_weight ? load(share_.norm_weight + share_.column(head)) : Vector<bf16>{};
    const Vector<bf16> theirs = is_backward ? weight : partners(weight);
    const float offset = share_.norm_weight ? r_.weight_offset : 1.f;
    own_ = generate<float>([&](int i) { return (weight[i] + offset) * cos_[i] * scale_; });
    others_ = generate<float>([&](int i) { return (theirs[i] + offset) * sin_[i] * sine_scale_; });
  }

  __device__ __forceinline__ Vector<float> operator()(const Vector<bf16>& x) const {
    const Vector<bf16> theirs = partners(x);
    return generate<float>([&](int i) { return fmaf(x[i], own_[i], theirs[i] * others_[i]); });
  }

 private:
  __device__ __forceinline__ Vector<bf16> partners(Vector<bf16> x) const {
    CUTE_UNROLL
    for (uint32_t& word : x.words) word = __shfl_sync(~0u, word, partner_);
    return x;
  }

  const Rotary& r_;
  const Share<lanes>& share_;
  int partner_;
  float scale_, sine_scale_;
  Vector<bf16> cos_, sin_ = {};
  Vector<float> own_, others_;
};

// A mean over all the queries, and one over all the keys, for norms that span their heads.
struct SpanningMean {
  float of_queries = 0.f, of_keys = 0.f;

  __device__ __forceinline__ void add(Role role, float value) {
    of_queries += role == kQuery ? value : 0.f;
    of_keys += role == kKey ? value : 0.f;
  }
  template <int slot>
  __device__ __forceinline__ void finish(const Rotary& r) {
    of_queries = reduce_block<slot>(of_queries, Sum()) / (r.q_heads * r.dim);
    of_keys = reduce_block<slot + 1>(of_keys, Sum()) / (r.k_heads * r.dim);
  }
  __device__ __forceinline__ float of(Role role) const {
    return role == kQuery ? of_queries : of_keys;
  }
};

template <int lanes, bool spans_heads>
__global__ void __launch_bounds__(kMaxRowThreads, spans_heads ? 2 : 3)
    fp8lora_norm_rotary(Rows, Rotary r, bf16* q, bf16* k, Cache cache) {
  if (blockIdx.x == 0) {
    if (r.q_weight) prefetch_vector(r.q_weight, spans_heads ? r.q_heads * r.dim : r.dim);
    if (r.k_weight) prefetch_vector(r.k_weight, spans_heads ? r.k_heads * r.dim : r.dim);
  }
  // In this order, so that attention's blocks spread over the multiprocessors that the GEMM held.
  await_previous_kernel();
  start_next_kernel();
  SpanningMean square;
  if constexpr (spans_heads) {
    for_each_share<lanes>(r, kKey, [&](const Share<lanes>& share) {
      CUTE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const Vector<bf16> x = share.input(round);
        square.add(share.role, dot(x, x));
      }
    });
    square.finish<0>(r);
  }

  const int slot = cache.keys ? cache.slots[own_token()] : -1;
  for_each_share<lanes>(r, cache.keys ? kValue : kKey, [&](const Share<lanes>& share) {
    Vector<bf16> x[kRounds];
    CUTE_UNROLL
    for (int round = 0; round < kRounds; ++round) x[round] = share.input(round);
    if (share.role != kValue) {
      Turn<lanes, false> turn(r, share);
      CUTE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        if (spans_heads || round == 0) turn.weigh(spans_heads ? share.head(round) : 0);
        float inverse_rms = 1.f;
        if (share.norm_weight) {
          const float mean =
              spans_heads ? square.of(share.role) : share.head_mean(dot(x[round], x[round]));
          inverse_rms = rsqrtf(mean + r.eps);
        }
        const Vector<float> turned = turn(x[round]);
        x[round] = generate<bf16>([&](int i) { return turned[i] * inverse_rms; });
      }
    }

    bf16* to = row_of(share.role == kQuery ? q : k, share.heads * r.dim);
    int64_t head_stride = r.dim;
    bool writes = share.is_real();
    if (cache.keys && share.role != kQuery) {
      to = (share.role == kKey ? cache.keys : cache.values) +
           slot / cache.page_size * cache.page_stride + slot % cache.page_size * cache.token_stride;
      head_stride = cache.head_stride;
      writes = slot >= 0 && share.offset < cache.dim;
    }
    CUTE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int head = share.head(round);
      if (writes && head < share.heads) store(to + head * head_stride + share.offset, x[round]);
    }
  });
}

template <int lanes, bool spans_heads>
__global__ void __launch_bounds__(kMaxRowThreads, spans_heads ? 2 : 3)
    fp8lora_norm_rotary_backward(Rows rows, Rotary r, const __grid_constant__ HeadGradients d,
                                 bf16* dx) {
  await_inputs();
  const int batch = own_token() / d.length, token = own_token() % d.length;
  auto fetch = [&](const Share<lanes>& share, Vector<bf16>(&dy)[kRounds],
                   Vector<bf16>(&x)[kRounds]) {
    const Heads& from = d.by_role[share.role];
    const bf16* own =
        from.data + batch * from.batch_stride + token * from.token_stride + share.offset;
    CUTE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      dy[round] =
          share.holds(round) ? load(own + share.head(round) * from.head_stride) : Vector<bf16>{};
      x[round] = share.norm_weight ? share.input(round) : Vector<bf16>{};
    }
  };
  SpanningMean square, along_x;
  if constexpr (spans_heads) {
    for_each_share<lanes>(r, kKey, [&](const Share<lanes>& share) {
      Vector<bf16> dy[kRounds], x[kRounds];
      fetch(share, dy, x);
      Turn<lanes, true> turn_back(r, share);
      CUTE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        turn_back.weigh(share.head(round));
        square.add(share.role, dot(x[round], x[round]));
        along_x.add(share.role, dot(turn_back(dy[round]), x[round]));
      }
    });
    square.finish<0>(r);
    along_x.finish<2>(r);
  }

  RowQuantizer<> quantizer(rows);
  for_each_share<lanes>(r, r.has_gates ? kGate : kValue, [&](const Share<lanes>& share) {
    Vector<bf16> dy[kRounds], x[kRounds];
    fetch(share, dy, x);
    if (share.role <= kKey) {
      Turn<lanes, true> turn_back(r, share);
      CUTE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        if (spans_heads || round == 0) turn_back.weigh(spans_heads ? share.head(round) : 0);
        const Vector<float> d_normed = turn_back(dy[round]);
        float inverse_rms = 1.f, along = 0.f;
        if (share.norm_weight) {
          auto mean = [&](const SpanningMean& spanning, const auto& times_x) {
            return spans_heads ? spanning.of(share.role) : share.head_mean(dot(times_x, x[round]));
          };
          inverse_rms = rsqrtf(mean(square, x[round]) + r.eps);
          along = mean(along_x, d_normed) * inverse_rms * inverse_rms;
        }
        dy[round] = generate<bf16>(
            [&](int i) { return inverse_rms * (d_normed[i] - x[round][i] * along); });
      }
    }
    CUTE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (share.holds(round)) quantizer.write(dx, share.qkv_column(round), dy[round]);
    }
  });
  quantizer.finish();
}

}  // namespace

void norm_rotary(const Rotary& r, int tokens, bf16* q, bf16* k, const Cache& cache,
                 cudaStream_t stream) {
  with_lanes(r.dim, [&](auto lanes) {
    // The block's size orders a sum over heads, so a cache must not change it then.
    const int warps = Share<lanes>::count(r, cache.keys || r.spans_heads ? kValue : kKey);
    const auto kernel =
        r.spans_heads ? fp8lora_norm_rotary<lanes, true> : fp8lora_norm_rotary<lanes, false>;
    launch_warps(kernel, Rows{tokens}, warps, stream, r, q, k, cache);
  });
}

void norm_rotary_backward(const Rotary& r, const HeadGradients& gradients, bf16* dx,
                          const Rows& rows, cudaStream_t stream) {
  with_lanes(r.dim, [&](auto lanes) {
    const int warps = Share<lanes>::count(r, r.has_gates ? kGate : kValue);
    const auto kernel = r.spans_heads ? fp8lora_norm_rotary_backward<lanes, true>
                                      : fp8lora_norm_rotary_backward<lanes, false>;
    launch_warps(kernel, rows, warps, stream, r, gradients, dx);
  });
}

}  // namespace fp8lora
