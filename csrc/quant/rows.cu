// Activations, gradients and row-scaled weights: a scale for each row, or for 128 of its columns.
#include "row_kernel.cuh"

namespace fp8lora {
namespace {

// fp16 has too little range to hold a gradient that row scales were folded into.
template <class T>
using KeptAs = std::conditional_t<std::is_same_v<T, bf16>, bf16, float>;

template <class T>
__global__ void __launch_bounds__(kMaxRowThreads) fp8lora_quantize_rows(Rows rows, const T* x) {
  await_inputs();
  RowQuantizer<KeptAs<T>> quantizer(rows);
  for_each_vector<4>(
      rows.width, [&](int column) { return load(row_of(x, rows.width) + column); },
      [&](int column, const Vector<T>& vector) {
        if constexpr (std::is_same_v<T, __half>) {
          quantizer.add(column, generate<float>([&](int i) { return vector[i]; }));
        } else {
          quantizer.add(column, vector);
        }
      });
  quantizer.finish();
}

}  // namespace

void quantize_rows(const void* x, Dtype dtype, const Rows& rows, cudaStream_t stream) {
  with_type(x, dtype, [&](auto* typed) {
    using T = std::decay_t<decltype(*typed)>;
    launch_rows<KeptAs<T>>(fp8lora_quantize_rows<T>, rows, stream, typed);
  });
}

}  // namespace fp8lora
