#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

namespace shardbench::cuda {

void check(cudaError_t status, const char* call);
// ensure() for .cu files, which keep fmt out: nvcc cannot compile every version of it.
void require(bool condition, const char* otherwise);

// Owns a handle of any of the CUDA libraries. Errors on release are dropped: the device keeps them.
template <class Handle, auto Destroy>
struct Release {
  void operator()(Handle handle) const { static_cast<void>(Destroy(handle)); }
};
template <class Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Release<Handle, Destroy>>;

}  // namespace shardbench::cuda
