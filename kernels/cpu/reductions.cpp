#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/terms.h"

namespace shardbench::cpu {
namespace {

template <class Out, class Term>
void sum_rows(int64_t rows, int64_t cols, const Term& term, Matrix<Out> out, bool accumulate) {
  std::vector<Wide<Out>> totals(cols);
  Loop()(rows, cols, [&](int64_t r, int64_t c) { totals[c] += term(r, c); });
  for (int64_t c = 0; c < cols; ++c) out.set(0, c, totals[c], accumulate);
}

}  // namespace

void run(const ColumnSum& call) {
  with_types<Bfloat16>(call.x.dtype(), call.out.dtype(), [&]<class T, class Out>() {
    sum_rows<Out>(call.x.rows(), call.x.cols(), Matrix<T>(call.x), call.out, call.accumulate);
  });
}

void run(const NormWeightGradient& call) {
  with_types<Bfloat16>(call.x.dtype(), call.out.dtype(), [&]<class T, class Out>() {
    sum_rows<Out>(call.statistics.size() / 2, call.out.size(), norm_weight_term<T>(call), call.out,
                  call.accumulate);
  });
}

void run(const Sum& call) {
  with_type<Bfloat16>(call.x.dtype(), [&]<class T>() {
    const SumTerm<T> term{call.x, call.term};
    const int64_t count = call.x.size();
    double total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; ++i) total += term(i);
    Matrix<double>(call.out).set(0, 0, total, call.accumulate);
  });
}

void run(const Checksum& call) {
  const ChecksumTerm term{call.x.data<std::uint16_t>()};
  uint64_t total = 0;
  for (int64_t i = 0; i < call.x.bytes() / 2; ++i) total += term(i);
  *call.out.data<uint64_t>() = total;
}

}  // namespace shardbench::cpu
