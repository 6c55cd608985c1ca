#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/elementwise.h"
#include "kernels/rowwise.h"

namespace shardbench::cuda {
namespace {

template <class Call>
concept Elementwise = requires(const Loop& loop, const Call& call) {
  elementwise::run(loop, call);
};

template <class Call>
concept Rowwise = requires(const Rows& loop, const Call& call) {
  rowwise::run(loop, call);
};

}  // namespace

bool run_shared(const Context& context, const KernelCall& call) {
  return std::visit(
      [&]<class Call>(const Call& typed) {
        if constexpr (Elementwise<Call>) elementwise::run(Loop{context.stream}, typed);
        if constexpr (Rowwise<Call>) rowwise::run(Rows{context.stream}, typed);
        return Elementwise<Call> || Rowwise<Call>;
      },
      call);
}

}  // namespace shardbench::cuda
