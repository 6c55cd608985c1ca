#include "tests/standin/selftest/fixture.h"

#include <mpi.h>

#include <algorithm>

namespace standin {

int world_rank() {
  static const int rank = [] {
    int number = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &number);
    MPI_Comm_rank(MPI_COMM_WORLD, &number);
    return number;
  }();
  return rank;
}

testing::AssertionResult breaks(const std::string& words, const std::function<void()>& misuse) {
  try {
    misuse();
  } catch (const Violation& broken) {
    if (std::string(broken.what()).find(words) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "another rule fired: " << broken.what();
  }
  return testing::AssertionFailure() << "no rule fired";
}

RawCuda::RawCuda() {
  violations_throw() = true;
  for (cudaStream_t* each : {&stream, &other_stream}) {
    cudaStreamCreateWithPriority(each, cudaStreamNonBlocking, 0);
  }
  for (float** each : {&x, &y}) cudaMalloc(reinterpret_cast<void**>(each), kBytes);
  cudaMallocHost(reinterpret_cast<void**>(&host), kBytes);
}

RawCuda::~RawCuda() {
  cudaDeviceReset();
  for (float* each : {x, y}) cudaFree(each);
  cudaFreeHost(host);
  for (cudaStream_t each : {stream, other_stream}) cudaStreamDestroy(each);
  violations_throw() = false;
}

cudaEvent_t RawCuda::record(cudaStream_t on, unsigned flags) {
  cudaEvent_t event = nullptr;
  cudaEventCreateWithFlags(&event, flags);
  events_.emplace_back(event);
  cudaEventRecord(event, on);
  return event;
}

void RawCuda::finish(cudaStream_t on) {
  cudaEvent_t event = record(on);
  while (cudaEventQuery(event) == cudaErrorNotReady) {
  }
}

bool RawCuda::stays_busy(cudaStream_t on) {
  cudaEvent_t event = record(on);
  for (int query = 0; query < 200; ++query) cudaEventQuery(event);
  return cudaEventQuery(event) == cudaErrorNotReady;
}

void RawCuda::write(float* to, const std::vector<float>& values) {
  std::copy(values.begin(), values.end(), host);
  cudaMemcpyAsync(to, host, values.size() * sizeof(float), cudaMemcpyHostToDevice, stream);
  finish(stream);
}

std::vector<float> RawCuda::read(const float* from, size_t count) {
  cudaMemcpyAsync(host, from, count * sizeof(float), cudaMemcpyDeviceToHost, stream);
  finish(stream);
  return {host, host + count};
}

}  // namespace standin

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (RUN_ALL_TESTS() != 0 || testing::UnitTest::GetInstance()->test_to_run_count() == 0) return 1;
  int started = 0;
  MPI_Initialized(&started);
  return started != 0 ? MPI_Finalize() : 0;
}
