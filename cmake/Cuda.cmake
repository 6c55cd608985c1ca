# Sets SHARDBENCH_WITH_CUDA, and if it is on, enables the language and finds the libraries.
set(SHARDBENCH_WITH_CUDA OFF)
if(NOT SHARDBENCH_CUDA)
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  find_program(SHARDBENCH_NVCC NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  if(NOT SHARDBENCH_NVCC AND SHARDBENCH_CUDA STREQUAL AUTO)
    message(STATUS "nvcc was not found: building the CPU backend only")
    return()
  elseif(NOT SHARDBENCH_NVCC)
    message(FATAL_ERROR "SHARDBENCH_CUDA is ON, but nvcc was not found. Put it on PATH or set CUDA_HOME.")
  endif()
  set(CMAKE_CUDA_COMPILER ${SHARDBENCH_NVCC})
endif()

# Machine code for each generation, and PTX of the newest for GPUs that come later.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_gpus)
  if(known_gpus MATCHES "sm_100")
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
endif()

enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which is the first to know nvcc's flag
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
find_package(CUDAToolkit 12 REQUIRED)
find_package(NCCL 2.18)
if(NOT NCCL_FOUND)
  message(FATAL_ERROR "The CUDA Toolkit was found, but not NCCL 2.18 or later. Install libnccl-dev, set "
                      "NCCL_HOME, or build for the CPU alone with -DSHARDBENCH_CUDA=OFF.")
endif()
set(SHARDBENCH_WITH_CUDA ON)
