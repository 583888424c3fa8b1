// What each folder's `ops.cpp` needs to turn torch's tensors into its kernels' pointers.
//
// Those launchers are private. `fp8lora.ops` checks shapes, allocates outputs and defines the
// public ops, so that they exist on a machine with no nvcc. What is checked here is what a kernel
// would otherwise misread.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <climits>
#include <optional>

#include "common.h"
#include "quant/params.h"

namespace fp8lora {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

template <class T>
constexpr ScalarType kScalarType = std::is_same_v<T, bf16>      ? ScalarType::BFloat16
                                   : std::is_same_v<T, float>   ? ScalarType::Float
                                   : std::is_same_v<T, bool>    ? ScalarType::Bool
                                   : std::is_same_v<T, int>     ? ScalarType::Int
                                   : std::is_same_v<T, int64_t> ? ScalarType::Long
                                                                : ScalarType::Float8_e4m3fn;

// One launch: makes its first tensor's device current, and holds the others to that device.
class Call {
 public:
  explicit Call(const Tensor& first) : device_(first.get_device_index()), guard_(device_) {}

  cudaStream_t stream() const {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_, &stream));
    return static_cast<cudaStream_t>(stream);
  }

  template <class T>
  T* strided(const Tensor& tensor, const char* name) const {
    STD_TORCH_CHECK(tensor.scalar_type() == kScalarType<T>, name, " has the wrong dtype");
    STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device_, name,
                    " is on another device");
    return tensor.numel() == 0 ? nullptr : static_cast<T*>(tensor.data_ptr());
  }

  template <class T = bf16>
  T* contiguous(const Tensor& tensor, const char* name) const {
    STD_TORCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
    return aligned(strided<T>(tensor, name), name);
  }

  template <class T = bf16>
  T* optional(const OptionalTensor& tensor, const char* name) const {
    return tensor ? contiguous<T>(*tensor, name) : nullptr;
  }

  template <class T = bf16>
  Matrix matrix(const Tensor& tensor, const char* name) const {
    const int64_t pitch = tensor.stride(0) * sizeof(T);
    STD_TORCH_CHECK(tensor.dim() == 2 && tensor.stride(1) == 1 && pitch % 16 == 0, name,
                    " must be row-major, with a stride that is a multiple of 16 bytes");
    return {aligned(strided<T>(tensor, name), name), size(tensor, 0), size(tensor, 1), pitch};
  }

  // The matrices of `[count, rows, columns]`, one below another.
  template <class T = bf16>
  Matrix stack(const Tensor& tensor, const char* name) const {
    const int64_t pitch = tensor.size(2) * sizeof(T);
    STD_TORCH_CHECK(pitch % 16 == 0, name, " must have rows of whole 16-byte vectors");
    STD_TORCH_CHECK(tensor.size(0) * tensor.size(1) <= INT_MAX / 2, name, " has over 2^30 rows");
    return {contiguous<T>(tensor, name), size(tensor, 0) * size(tensor, 1), size(tensor, 2), pitch};
  }

  static int size(const Tensor& tensor, int dim) {
    STD_TORCH_CHECK(tensor.size(dim) <= INT_MAX / 2, "a dimension exceeds the limit of 2^30");
    return tensor.size(dim);
  }

 private:
  template <class T>
  static T* aligned(T* data, const char* name) {
    STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(data) % 16 == 0, name, " must be 16-byte aligned");
    return data;
  }

  const int32_t device_;
  const torch::stable::accelerator::DeviceGuard guard_;
};

inline int* signal_of(const Call& call, const OptionalTensor& signal) {
  return signal ? call.strided<int>(*signal, "signal") : nullptr;
}

#define ACTIVATION double linear, double cubic
#define ACTIVATION_SCHEMA "float linear, float cubic"

// The trailing arguments of every op that ends in a quantizer.
#define QUANTIZATION \
  OptionalTensor q, OptionalTensor scale, OptionalTensor column_scale, double amax_bound
#define QUANTIZATION_SCHEMA \
  "Tensor(y!)? q, Tensor(z!)? scale, Tensor? column_scale, float amax_bound"

inline Rows rows_of(const Call& call, const Tensor& result, QUANTIZATION) {
  return {Call::size(result, 0),
          Call::size(result, 1),
          call.optional<uint8_t>(q, "q"),
          q ? call.strided<float>(scale.value(), "scale") : nullptr,
          q && scale->size(1) > 1,
          call.optional<float>(column_scale, "column_scale"),
          float(amax_bound)};
}

inline Floats fp32_or_bf16(const Call& call, const Tensor& tensor, const char* name) {
  if (tensor.scalar_type() == ScalarType::Float) return {call.strided<float>(tensor, name), true};
  return {call.strided<bf16>(tensor, name), false};
}

}  // namespace fp8lora
