#include "kernels/cpu/blas.h"

#include <cblas.h>

#include <limits>

#include "runtime/error.h"

namespace shardbench::cpu {
namespace {

int narrow(int64_t value) {
  ensure(value <= std::numeric_limits<int>::max(), "a matrix dimension of {} is too large for BLAS", value);
  return static_cast<int>(value);
}

CBLAS_TRANSPOSE flag(Form form) { return form == Form::Transposed ? CblasTrans : CblasNoTrans; }

Form form(bool transposed) { return transposed ? Form::Transposed : Form::Plain; }

}  // namespace

#ifdef SHARDBENCH_OPENBLAS
std::string blas_name() { return openblas_get_config(); }
void set_blas_threads(int threads) { openblas_set_num_threads(threads); }
#else
std::string blas_name() { return "CBLAS"; }
void set_blas_threads(int threads) {
  if (threads != 1) {
    throw UsageError("--threads needs OpenBLAS; with this BLAS, use its own environment variable");
  }
}
#endif

template <class Real>
void gemm(int64_t m, int64_t n, int64_t k, Real alpha, Matrix<Real> a, Form a_form, Matrix<Real> b,
          Form b_form, Real beta, Matrix<Real> c) {
  const auto call = [&](auto routine) {
    routine(CblasRowMajor, flag(a_form), flag(b_form), narrow(m), narrow(n), narrow(k), alpha, a.data,
            narrow(a.stride), b.data, narrow(b.stride), beta, c.data, narrow(c.stride));
  };
  if constexpr (std::is_same_v<Real, double>) {
    call(cblas_dgemm);
  } else {
    call(cblas_sgemm);
  }
}

template void gemm(int64_t, int64_t, int64_t, float, Matrix<float>, Form, Matrix<float>, Form, float,
                   Matrix<float>);
template void gemm(int64_t, int64_t, int64_t, double, Matrix<double>, Form, Matrix<double>, Form, double,
                   Matrix<double>);

void run(const Matmul& call) {
  const int64_t k = call.transpose_a ? call.a.rows() : call.a.cols();
  if (k == 0 && !call.accumulate) elementwise::run(Loop(), Fill{call.out});
  if (k == 0 || call.out.size() == 0) return;
  with_accumulator(call.a.dtype(), [&]<class Real>() {
    using Content = typename Widened<Real>::Content;
    const Widened<Real> a(call.a);
    const Widened<Real> b(call.b);
    const Widened<Real> out(call.out, call.accumulate ? Content::Load : Content::Ignore);
    gemm<Real>(call.out.rows(), call.out.cols(), k, 1, a.at(), form(call.transpose_a), b.at(),
               form(call.transpose_b), call.accumulate ? 1 : 0, out.at());
    out.store();
  });
}

}  // namespace shardbench::cpu
