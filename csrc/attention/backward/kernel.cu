// Causal attention's backward over sequences of any lengths, as two runs of one kernel. The first
// holds queries and streams keys past them, for dQ. The second holds keys, for dK and dV.
//
// That computes the scores twice: seven products, where one pass would take five. In return each
// gradient is summed in one thread's registers. There are no atomics and no fp32 copy of dQ to
// clear and convert, and the same inputs always give the same bits.
//
//   warps 0-7   two consumer warpgroups, 64 held rows each. While one does its arithmetic, the
//               other has the tensor cores. With wide heads they hold the same rows, and each
//               does half of the products
//   warp  8     loads tiles by TMA, and the streamed queries' statistics
//
//   full[s], empty[s]       guard stages[s] and statistics[s]: the first from the consumers, until
//                           TMA's bytes are in; the second from the producer, until every consumer
//                           warp is done
//   held_full, held_empty   do the same for each part of `held`
//   passed_full, passed_empty   do the same for `passed`, between the two warpgroups
//   staged_output[w]        belongs to warp w
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED  // for stages of 80 rows
#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>

#include "../../hopper/tensor_map.h"
#include "../../launch.cuh"
#include "gradients.cuh"
#include "producer.cuh"

namespace fp8lora::attention {
namespace {

template <class C>
__global__ void __launch_bounds__(kThreads, 1)
    fp8lora_attention_backward(const __grid_constant__ Backward p,
                               const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& smem = *reinterpret_cast<SharedStorage<C>*>(shared_bytes);
  if (threadIdx.x == 0) {
    for (int block = 0; block < C::kHeldBlocks; ++block) {
      smem.held_full[block].init(1);
      smem.held_empty[block].init(32 * kConsumerWarps / C::kHeldBlocks);
    }
    smem.passed_full.init(128);
    smem.passed_empty.init(128);
    for (int stage = 0; stage < C::kStages; ++stage) {
      smem.full[stage].init(C::kHoldsKeys ? 1 + 32 : 1);
      smem.empty[stage].init(32 * kConsumerWarps);
    }
    cutlass::arch::fence_barrier_init();
  }
  __syncthreads();
  await_inputs();

  constexpr int kOfProducer = C::kHoldsKeys && C::kParts > 1 ? 40 : 24;  // registers
  const int warp = cutlass::canonical_warp_idx_sync();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<kOfProducer>();
    if (warp == kConsumerWarps) {
      Producer<C> producer(p, maps, smem);
      for_each_work<C>(p, [&](const Work<C>& work) { producer.load(work); });
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<(504 - kOfProducer) / 2>();
    Consumer<C> consumer(p, smem);
    for_each_work<C>(p, [&](const Work<C>& work) {
      if constexpr (C::kIsWide) {
        consumer.warpgroup == 0 ? wide_gradients<C, true>(consumer, work)
                                : wide_gradients<C, false>(consumer, work);
      } else if constexpr (C::kHoldsKeys) {
        key_gradients(consumer, work);
      } else {
        query_gradient(consumer, work);
      }
    });
  }
}

template <class C>
void launch(const Backward& p, cudaStream_t stream) {
  constexpr int kSharedBytes = sizeof(SharedStorage<C>);
  reserve_shared_memory(fp8lora_attention_backward<C>, kSharedBytes);
  auto maps_of = [&](const Matrix& matrix, bool is_keys) {
    return tensor_map(matrix, 2, is_keys == C::kHoldsKeys ? kRows : C::kStreamed, kRowBytes);
  };
  TensorMaps maps{{maps_of(p.q, false), maps_of(p.d_out, false)},
                  {maps_of(p.k, true), maps_of(p.v, true)},
                  maps_of(p.out, false)};
  if (C::kHoldsKeys) std::swap(maps.held, maps.streamed);
  const int works = C::kHoldsKeys ? p.key_tiles.count * p.kv_heads : p.query_tiles.count * p.heads;
  const Grid grid{dim3(std::min(works * C::kParts * 2 / C::kHeldBlocks, multiprocessors())),
                  kThreads, kSharedBytes};
  launch_early("launching attention's backward", fp8lora_attention_backward<C>, grid, stream, p,
               maps);
}

}  // namespace

void backward(const Backward& p, cudaStream_t stream) {
  auto launch_both = [&](auto dim, auto has_mask) {
    launch<Config<Holds::kQueries, dim, has_mask>>(p, stream);
    launch<Config<Holds::kKeys, dim, has_mask>>(p, stream);
  };
  with_head_dim<512>(p.dim, [&](auto dim) {
    p.mask ? launch_both(dim, std::true_type()) : launch_both(dim, std::false_type());
  });
}

}  // namespace fp8lora::attention
