#pragma once

#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "runtime/cuda/check.h"
#include "tests/standin/rules.h"

namespace standin {

// Starts MPI at the first call.
int world_rank();

// Passes if `misuse` is stopped by a rule whose text contains `words`.
testing::AssertionResult breaks(const std::string& words, const std::function<void()>& misuse);

// Two streams and two buffers, used through the vendor's API alone.
class RawCuda : public testing::Test {
 public:
  RawCuda();
  ~RawCuda() override;

 protected:
  static constexpr size_t kCount = 1024;
  static constexpr size_t kBytes = kCount * sizeof(float);

  cudaEvent_t record(cudaStream_t on, unsigned flags = cudaEventDisableTiming);
  void finish(cudaStream_t on);
  // Whether the stream is still busy after many queries.
  bool stays_busy(cudaStream_t on);
  // Both are ordered on `stream`, and finished on return.
  void write(float* to, const std::vector<float>& values);
  std::vector<float> read(const float* from, size_t count);

  cudaStream_t stream = nullptr;
  cudaStream_t other_stream = nullptr;
  float* x = nullptr;
  float* y = nullptr;
  float* host = nullptr;

 private:
  std::vector<shardbench::cuda::Owned<cudaEvent_t, cudaEventDestroy>> events_;
};

}  // namespace standin
