// fp8lora._C: facts about the build. Loading it also registers the launchers in each folder's
// ops.cpp.
#include <cuda_runtime_api.h>
#include <cutlass/version.h>
#include <pybind11/pybind11.h>

namespace py = pybind11;

PYBIND11_MODULE(_C, module) {
  module.attr("cuda_version") = py::make_tuple(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
  module.attr("cutlass_version") = py::make_tuple(CUTLASS_MAJOR, CUTLASS_MINOR, CUTLASS_PATCH);
  // Tokens in a tile; gemm/launch.cuh instantiates each, the narrow ones for the forward alone.
  module.attr("wide_tiles") = py::make_tuple(128, 256);
  module.attr("narrow_tiles") = py::make_tuple(16, 32, 64);
  module.attr("long_tiles") = py::make_tuple(96, 128, 192);  // and there, for row-scaled FP8 alone
}
