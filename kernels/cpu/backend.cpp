#include "kernels/backend.h"

#include "kernels/cpu/blas.h"
#include "kernels/cpu/kernels.h"
#include "runtime/cpu/device.h"

namespace shardbench {
namespace {

template <class Call>
void execute(const Call& call) {
  if constexpr (requires { elementwise::run(cpu::Loop(), call); }) {
    elementwise::run(cpu::Loop(), call);
  } else if constexpr (requires { rowwise::run(cpu::Rows(), call); }) {
    rowwise::run(cpu::Rows(), call);
  } else {
    cpu::run(call);
  }
}

class CpuKernels : public KernelSet {
 public:
  explicit CpuKernels(cpu::WorkerStream& stream) : stream_(stream) {}

  void launch(const KernelCall& call) override {
    stream_.enqueue([call] { std::visit([](const auto& typed) { execute(typed); }, call); });
  }
  std::string library() const override { return cpu::blas_name(); }

 private:
  cpu::WorkerStream& stream_;
};

}  // namespace

Backend make_cpu_backend(int ranks_on_host, int threads) {
  cpu::set_blas_threads(threads);
  auto device = std::make_unique<cpu::CpuDevice>(ranks_on_host);
  auto kernels = std::make_unique<CpuKernels>(device->compute_stream());
  return {std::move(device), std::move(kernels)};
}

}  // namespace shardbench
