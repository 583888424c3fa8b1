// Q/K RMSNorm + rotary, and its backward + quantize. A thread block takes a token, and each warp a
// share of its heads, all of one role, so that no branch or weight changes from head to head.
#include "head_lane.cuh"
#include "params.h"

namespace fp8lora {
namespace {

constexpr int kRounds = 4;  // vectors of a share that each thread holds

enum Role { kQuery, kKey, kValue, kGate };

// A head has `vectors` of eight values. Where those outnumber a warp's lanes, each lane holds two
// neighbours, in two rounds.
template <int vectors>
class Share : HeadLane<std::min(vectors, 32)> {
  using Lane = HeadLane<std::min(vectors, 32)>;

 public:
  static constexpr int kLanes = 32 / Lane::kHeadsInWarp, kRoundsOfHead = vectors / kLanes;
  static constexpr int kHeads = kRounds / kRoundsOfHead * Lane::kHeadsInWarp;

  using Lane::head_mean;

  // Of the roles up to `last`.
  __host__ __device__ static int count(const Rotary& r, Role last) {
    const int queries = ceil_div(r.q_heads, kHeads), keys = ceil_div(r.k_heads, kHeads);
    return queries * (last == kGate ? 2 : 1) + keys * (last == kKey ? 1 : 2);
  }

  __device__ __forceinline__ Share(const Rotary& r, int index) : Lane{r.dim} {
    const int queries = ceil_div(r.q_heads, kHeads), keys = ceil_div(r.k_heads, kHeads);
    role = Role((index >= queries) + (index >= queries + keys) + (index >= queries + 2 * keys));
    index -= role == kQuery ? 0 : queries + (role - 1) * keys;
    first_ = index * kHeads + threadIdx.x % 32 / kLanes;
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
    return first_ + round / kRoundsOfHead * Lane::kHeadsInWarp;
  }
  __device__ __forceinline__ int offset(int round) const {
    return kRoundsOfHead * Lane::offset + round % kRoundsOfHead * kVector;
  }
  __device__ __forceinline__ bool holds(int round) const {
    return head(round) < heads && offset(round) < this->dim;
  }
  __device__ __forceinline__ int qkv_column(int round) const {
    return (qkv_first_ + qkv_step_ * head(round)) * this->dim + offset(round);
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

template <int vectors, class Body>
__device__ __forceinline__ void for_each_share(const Rotary& r, Role last, Body&& body) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so the compiler knows it is uniform
  for (int index = warp; index < Share<vectors>::count(r, last); index += blockDim.x / 32) {
    body(Share<vectors>(r, index));
  }
}

// The norm's weight, the rotary and the query's scale, as one linear map: a value times `own_`,
// plus its partner in the other half of the head times `others_`.
template <int vectors, bool spans_heads, bool is_backward>
class Turn {
  static constexpr int kRoundsOfHead = Share<vectors>::kRoundsOfHead;

 public:
  __device__ __forceinline__ Turn(const Rotary& r, const Share<vectors>& share)
      : r_(r), share_(share), position_(own_token() % r.positions) {
    const bool is_scaled = r.query_scale && share.role == kQuery;
    scale_ = is_scaled ? __bfloat162float(r.query_scale[position_]) : 1.f;
  }

  // Each round in turn. It loads only what differs from the last.
  __device__ __forceinline__ void begin(int round) {
    const bool has_moved = round == 0 || kRoundsOfHead > 1;
    if (has_moved) look_up(share_.offset(round));
    if (has_moved || spans_heads) weigh(spans_heads ? share_.head(round) : 0, share_.offset(round));
  }

  __device__ __forceinline__ Vector<float> operator()(const Vector<bf16>& x) const {
    const Vector<bf16> theirs = partners(x);
    return generate<float>([&](int i) { return fmaf(x[i], own_[i], theirs[i] * others_[i]); });
  }

 private:
  __device__ __forceinline__ void look_up(int offset) {
    const int half = r_.turned / 2, step = offset >= r_.turned ? 0 : offset < half ? half : -half;
    partner_ = threadIdx.x % 32 + step / (kRoundsOfHead * kVector);
    sine_scale_ = (step > 0) == is_backward ? scale_ : -scale_;
    cos_ = generate<bf16>([](int) { return 1.f; });
    sin_ = {};
    if (step) {
      const int64_t at = int64_t(position_) * r_.turned + offset;
      cos_ = load(r_.cos + at);
      sin_ = load(r_.sin + at + (is_backward ? step : 0));
    }
  }

  // Takes the weight of one head, of those that a norm spans.
  __device__ __forceinline__ void weigh(int head, int offset) {
    const bool has_weight = share_.norm_weight && head < share_.heads && offset < r_.dim;
    const auto weight =
        has_weight ? load(share_.norm_weight + head * r_.dim + offset) : Vector<bf16>{};
    const Vector<bf16> theirs = is_backward ? weight : partners(weight);
    const float added = share_.norm_weight ? r_.weight_offset : 1.f;
    own_ = generate<float>([&](int i) { return (weight[i] + added) * cos_[i] * scale_; });
    others_ = generate<float>([&](int i) { return (theirs[i] + added) * sin_[i] * sine_scale_; });
  }

  __device__ __forceinline__ Vector<bf16> partners(Vector<bf16> x) const {
    CUTE_UNROLL
    for (uint32_t& word : x.words) word = __shfl_sync(~0u, word, partner_);
    return x;
  }

  const Rotary& r_;
  const Share<vectors>& share_;
  const int position_;
  int partner_;
  float scale_, sine_scale_;
  Vector<bf16> cos_, sin_;
  Vector<float> own_, others_;
};

// This lane's part of the dot product of two heads, each of which begins at a round's vector.
template <int vectors, class A>
__device__ __forceinline__ float head_dot(const Vector<A>* a, const Vector<bf16>* b) {
  return Share<vectors>::kRoundsOfHead == 1 ? dot(*a, *b) : dot(a[0], b[0]) + dot(a[1], b[1]);
}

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

template <int vectors, bool spans_heads>
__global__ void __launch_bounds__(kMaxRowThreads, spans_heads || vectors > 32 ? 2 : 3)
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
    for_each_share<vectors>(r, kKey, [&](const Share<vectors>& share) {
      CUTE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        const Vector<bf16> x = share.input(round);
        square.add(share.role, dot(x, x));
      }
    });
    square.finish<0>(r);
  }

  const int slot = cache.keys ? cache.slots[own_token()] : -1;
  for_each_share<vectors>(r, cache.keys ? kValue : kKey, [&](const Share<vectors>& share) {
    Vector<bf16> x[kRounds];
    CUTE_UNROLL
    for (int round = 0; round < kRounds; ++round) x[round] = share.input(round);
    if (share.role != kValue) {
      Turn<vectors, spans_heads, false> turn(r, share);
      float inverse_rms = 1.f;
      CUTE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        turn.begin(round);
        if (share.norm_weight && round % share.kRoundsOfHead == 0) {
          const float mean = spans_heads ? square.of(share.role)
                                         : share.head_mean(head_dot<vectors>(x + round, x + round));
          inverse_rms = rsqrtf(mean + r.eps);
        }
        const Vector<float> turned = turn(x[round]);
        x[round] = generate<bf16>([&](int i) { return turned[i] * inverse_rms; });
      }
    }

    bf16* to = row_of(share.role == kQuery ? q : k, share.heads * r.dim);
    int64_t head_stride = r.dim;
    int width = r.dim;
    if (cache.keys && share.role != kQuery) {
      to = (share.role == kKey ? cache.keys : cache.values) +
           slot / cache.page_size * cache.page_stride + slot % cache.page_size * cache.token_stride;
      head_stride = cache.head_stride;
      width = slot >= 0 ? cache.dim : 0;
    }
    CUTE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int head = share.head(round), offset = share.offset(round);
      if (offset < width && head < share.heads) store(to + head * head_stride + offset, x[round]);
    }
  });
}

template <int vectors, bool spans_heads>
__global__ void __launch_bounds__(kMaxRowThreads, spans_heads || vectors > 32 ? 2 : 3)
    fp8lora_norm_rotary_backward(Rows rows, Rotary r, const __grid_constant__ HeadGradients d,
                                 bf16* dx) {
  constexpr int kRoundsOfHead = Share<vectors>::kRoundsOfHead;
  await_inputs();
  const int batch = own_token() / d.length, token = own_token() % d.length;
  auto fetch = [&](const Share<vectors>& share, Vector<bf16>(&dy)[kRounds],
                   Vector<bf16>(&x)[kRounds]) {
    const Heads& from = d.by_role[share.role];
    const bf16* own = from.data + batch * from.batch_stride + token * from.token_stride;
    CUTE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const bf16* at = own + share.head(round) * from.head_stride + share.offset(round);
      dy[round] = share.holds(round) ? load(at) : Vector<bf16>{};
      x[round] = share.norm_weight ? share.input(round) : Vector<bf16>{};
    }
  };
  SpanningMean square, along_x;
  if constexpr (spans_heads) {
    for_each_share<vectors>(r, kKey, [&](const Share<vectors>& share) {
      Vector<bf16> dy[kRounds], x[kRounds];
      fetch(share, dy, x);
      Turn<vectors, spans_heads, true> turn_back(r, share);
      CUTE_UNROLL
      for (int round = 0; round < kRounds; ++round) {
        turn_back.begin(round);
        square.add(share.role, dot(x[round], x[round]));
        along_x.add(share.role, dot(turn_back(dy[round]), x[round]));
      }
    });
    square.finish<0>(r);
    along_x.finish<2>(r);
  }

  RowQuantizer<> quantizer(rows);
  for_each_share<vectors>(r, r.has_gates ? kGate : kValue, [&](const Share<vectors>& share) {
    Vector<bf16> dy[kRounds], x[kRounds];
    fetch(share, dy, x);
    if (share.role <= kKey) {
      Turn<vectors, spans_heads, true> turn_back(r, share);
      CUTE_UNROLL
      for (int first = 0; first < kRounds; first += kRoundsOfHead) {
        Vector<float> d_normed[kRoundsOfHead];
        CUTE_UNROLL
        for (int j = 0; j < kRoundsOfHead; ++j) {
          turn_back.begin(first + j);
          d_normed[j] = turn_back(dy[first + j]);
        }
        float inverse_rms = 1.f, along = 0.f;
        if (share.norm_weight) {
          auto mean = [&](const SpanningMean& spanning, const auto* times_x) {
            return spans_heads ? spanning.of(share.role)
                               : share.head_mean(head_dot<vectors>(times_x, x + first));
          };
          inverse_rms = rsqrtf(mean(square, x + first) + r.eps);
          along = mean(along_x, d_normed) * inverse_rms * inverse_rms;
        }
        CUTE_UNROLL
        for (int j = 0; j < kRoundsOfHead; ++j) {
          dy[first + j] = generate<bf16>(
              [&](int i) { return inverse_rms * (d_normed[j][i] - x[first + j][i] * along); });
        }
      }
    }
    CUTE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      if (share.holds(round)) quantizer.write(dx, share.qkv_column(round), dy[round]);
    }
  });
  quantizer.finish();
}

template <class Body>
void with_vectors(int dim, Body&& body) {
  dim > 32 * kVector ? body(std::integral_constant<int, 64>()) : with_lanes(dim, body);
}

}  // namespace

void norm_rotary(const Rotary& r, int tokens, bf16* q, bf16* k, const Cache& cache,
                 cudaStream_t stream) {
  with_vectors(r.dim, [&](auto vectors) {
    // The block's size orders a sum over heads, so a cache must not change it then.
    const int warps = Share<vectors>::count(r, cache.keys || r.spans_heads ? kValue : kKey);
    const auto kernel =
        r.spans_heads ? fp8lora_norm_rotary<vectors, true> : fp8lora_norm_rotary<vectors, false>;
    launch_warps(kernel, Rows{tokens}, warps, stream, r, q, k, cache);
  });
}

void norm_rotary_backward(const Rotary& r, const HeadGradients& gradients, bf16* dx,
                          const Rows& rows, cudaStream_t stream) {
  with_vectors(r.dim, [&](auto vectors) {
    const int warps = Share<vectors>::count(r, r.has_gates ? kGate : kValue);
    const auto kernel = r.spans_heads ? fp8lora_norm_rotary_backward<vectors, true>
                                      : fp8lora_norm_rotary_backward<vectors, false>;
    launch_warps(kernel, rows, warps, stream, r, gradients, dx);
  });
}

}  // namespace fp8lora
