// Programmatic dependent launch: a kernel starts while the one before it still runs, so that its
// launch and its set-up cost nothing.
#pragma once

#include "common.h"

namespace fp8lora {

__device__ __forceinline__ void start_next_kernel() {
  asm volatile("griddepcontrol.launch_dependents;");
}

__device__ __forceinline__ void await_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Every thread calls it before it reads or writes device memory. Prefetching to L2 may come first:
// that never yields a stale value.
__device__ __forceinline__ void await_inputs() {
  start_next_kernel();
  await_previous_kernel();
}

// A signal lets a kernel overtake the one before it, for inputs that are older than both. That one
// raises the signal as soon as it has its own inputs. It has started by then, so this cannot hang.
__device__ __forceinline__ void raise_signal(int* signal) {
  if (!signal || threadIdx.x + blockIdx.x + blockIdx.y + blockIdx.z > 0) return;
  asm volatile("st.relaxed.gpu.global.s32 [%0], 1;" ::"l"(signal) : "memory");
}

__device__ __forceinline__ bool is_raised(const int* signal) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(signal) : "memory");
  return value;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Up to this many tokens, kernels are so short that three of them wait on one multiprocessor.
constexpr int kFewTokens = 256;

struct Grid {
  dim3 blocks;
  unsigned threads;
  size_t shared_bytes = 0;
  dim3 cluster = dim3(1);
  bool has_few_tokens = false;
};

// Call it before encoding a tensor map too: that needs the device's context on this thread.
template <class Kernel>
void reserve_shared_memory(Kernel kernel, int bytes) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
             "reserving shared memory");
}

// `kernel` must await the kernel before it.
template <class... Parameters, class... Arguments>
void launch_early(const char* what, void (*kernel)(Parameters...), const Grid& grid,
                  cudaStream_t stream, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[3];
  unsigned count = 0;
  auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[count].id = id;
    return attributes[count++].val;
  };
  add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed =
      1;
  if (const dim3 size = grid.cluster; size.x * size.y * size.z > 1) {
    add(cudaLaunchAttributeClusterDimension).clusterDim = {size.x, size.y, size.z};
  }
  // Kernels share a multiprocessor only if they agree on how its L1 is divided.
  if (grid.has_few_tokens)
    add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout = 100;
  const cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), grid.shared_bytes,
                                  stream,      attributes,         count};
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), what);
}

}  // namespace fp8lora
