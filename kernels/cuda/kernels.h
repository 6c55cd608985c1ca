// The host side of the CUDA kernels.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/calls.h"
#include "kernels/cuda/gemm.h"

namespace shardbench::cuda {

struct Context {
  static constexpr int64_t kScratchBytes = 128 * kMiB;

  cudaStream_t stream;
  Gemm& gemm;
  // Device memory for the length of one call. All calls run on one stream, so they can share it.
  std::byte* scratch;
};

// The kernels of elementwise.h and rowwise.h. Returns false if the call is none of them.
bool run_shared(const Context& context, const KernelCall& call);

void run(const Context& context, const ColumnSum& call);
void run(const Context& context, const Sum& call);
void run(const Context& context, const Checksum& call);
void run(const Context& context, const NormWeightGradient& call);
void run(const Context& context, const AttentionForward& call);
void run(const Context& context, const AttentionBackward& call);

}  // namespace shardbench::cuda
