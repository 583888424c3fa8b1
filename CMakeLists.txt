cmake_minimum_required(VERSION 3.26)

set(CMAKE_CUDA_ARCHITECTURES 90a-real)
project(fp8lora LANGUAGES CXX CUDA)
set(CMAKE_CXX_STANDARD 20)  # torch's headers
set(CMAKE_CUDA_STANDARD 17)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)

# Finds an installed package without importing it.
function(python_package_dir package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${package} is missing: install the build requirements in pyproject.toml")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

python_package_dir(torch torch_root)
python_package_dir(pybind11 pybind11_root)
include(third_party/cutlass.cmake)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp csrc/*.cu)
Python_add_library(_C MODULE WITH_SOABI ${sources})
set_target_properties(_C PROPERTIES CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)

# pybind11 goes before torch, whose own copy refuses the stable ABI.
target_include_directories(_C SYSTEM PRIVATE
  "${pybind11_root}/include" "${torch_root}/include" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_definitions(_C PRIVATE USE_CUDA TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(_C PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xptxas=--warn-on-spills>)
# libtorch.so is empty, but brings in whichever of torch's libraries are there at run time, so a
# CPU build of torch can compile the extension too.
target_link_libraries(_C PRIVATE cutlass -Wl,--no-as-needed "${torch_root}/lib/libtorch.so" -Wl,--as-needed)
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
