shardbench_library(shardbench_kernels
  SOURCES backend.cpp calls.cpp cpu/attention.cpp cpu/backend.cpp cpu/blas.cpp cpu/reductions.cpp
  PUBLIC shardbench_runtime
  PRIVATE BLAS::BLAS)
target_include_directories(shardbench_kernels SYSTEM PRIVATE ${CBLAS_INCLUDE_DIR})
target_compile_options(shardbench_kernels PRIVATE $<$<CONFIG:Release>:-O3>)
if(BLA_VENDOR STREQUAL OpenBLAS)
  target_compile_definitions(shardbench_kernels PRIVATE SHARDBENCH_OPENBLAS)
endif()

# A program links this, or in the tests the stand-in, to get make_cuda_backend().
if(SHARDBENCH_WITH_CUDA)
  shardbench_library(shardbench_gpu
    SOURCES cuda/attention.cu cuda/backend.cpp cuda/gemm.cpp cuda/reductions.cu cuda/shared_kernels.cu
    PUBLIC shardbench_kernels
    PRIVATE shardbench_runtime_cuda CUDA::cublasLt)
  set_target_properties(shardbench_gpu PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
else()
  shardbench_library(shardbench_gpu SOURCES no_cuda.cpp PUBLIC shardbench_kernels)
endif()
