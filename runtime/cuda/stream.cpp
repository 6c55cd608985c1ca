#include "runtime/cuda/stream.h"

#include <thread>

#include "runtime/error.h"

namespace shardbench::cuda {
namespace {

class GpuEvent : public Event {
 public:
  GpuEvent(cudaStream_t stream, unsigned flags, std::function<void()> poll_errors)
      : poll_errors_(std::move(poll_errors)) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreateWithFlags");
    event_.reset(event);
    check(cudaEventRecord(event, stream), "cudaEventRecord");
  }

  cudaEvent_t handle() const { return event_.get(); }

  // Polls, because cudaEventSynchronize would never return after a failure of NCCL.
  bool wait_for(std::chrono::microseconds limit) override {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (true) {
      const cudaError_t status = cudaEventQuery(handle());
      if (status == cudaSuccess) return true;
      if (status != cudaErrorNotReady) check(status, "work on the GPU");
      if (std::chrono::steady_clock::now() >= deadline) break;
      std::this_thread::yield();
    }
    poll_errors_();
    return false;
  }

  double seconds_since(Event& earlier) override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, dynamic_cast<GpuEvent&>(earlier).handle(), handle()),
          "cudaEventElapsedTime");
    return milliseconds / 1000;
  }

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
  std::function<void()> poll_errors_;
};

}  // namespace

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw Failure("{} failed: {}", call, cudaGetErrorString(status));
}

void require(bool condition, const char* otherwise) { ensure(condition, "{}", otherwise); }

GpuStream::GpuStream(Priority priority, std::function<void()> poll_errors)
    : poll_errors_(std::move(poll_errors)) {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                     priority == Priority::High ? highest : lowest),
        "cudaStreamCreateWithPriority");
  stream_.reset(stream);
}

std::shared_ptr<Event> GpuStream::record() {
  return std::make_shared<GpuEvent>(handle(), cudaEventDisableTiming, poll_errors_);
}

std::shared_ptr<Event> GpuStream::timestamp() {
  return std::make_shared<GpuEvent>(handle(), cudaEventDefault, poll_errors_);
}

void GpuStream::wait(const std::shared_ptr<Event>& event) {
  check(cudaStreamWaitEvent(handle(), dynamic_cast<GpuEvent&>(*event).handle(), 0), "cudaStreamWaitEvent");
}

void GpuStream::copy_bytes(void* to, const void* from, int64_t bytes, cudaMemcpyKind kind) {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, kind, handle()), "cudaMemcpyAsync");
}

void GpuStream::upload(const View& to, const std::byte* from) {
  copy_bytes(to.data(), from, to.bytes(), cudaMemcpyHostToDevice);
}

void GpuStream::download(std::byte* to, const View& from) {
  copy_bytes(to, from.data(), from.bytes(), cudaMemcpyDeviceToHost);
}

void GpuStream::copy(const View& to, const View& from) {
  copy_bytes(to.data(), from.data(), from.bytes(), cudaMemcpyDeviceToDevice);
}

void GpuStream::fill_bytes(const View& to, std::byte value) {
  if (to.bytes() == 0) return;
  check(cudaMemsetAsync(to.data(), static_cast<int>(value), to.bytes(), handle()), "cudaMemsetAsync");
}

}  // namespace shardbench::cuda
