#pragma once

#include <memory>
#include <string>

#include "kernels/cpu/kernels.h"

namespace shardbench::cpu {

std::string blas_name();
void set_blas_threads(int threads);

enum class Form { Plain, Transposed };

// Row-major c (m x n) = alpha op(a) op(b) + beta c, for float and double.
template <class Real>
void gemm(int64_t m, int64_t n, int64_t k, Real alpha, Matrix<Real> a, Form a_form, Matrix<Real> b,
          Form b_form, Real beta, Matrix<Real> c);

// A view as BLAS can take it: the view itself, or for bf16 an fp32 copy.
template <class Real>
class Widened {
 public:
  enum class Content { Load, Ignore };

  explicit Widened(const View& view, Content content = Content::Load) : view_(view), matrix_(view) {
    if (view.dtype() != DType::BF16) return;
    copy_ = std::make_unique_for_overwrite<Real[]>(view.size());  // NOLINT(*-avoid-c-arrays)
    matrix_ = Matrix<Real>(copy_.get(), view.cols());
    if (content == Content::Ignore) return;
    Loop()(view.rows(), view.cols(), elementwise::CopyElement<Bfloat16, Real>{view, matrix_, false});
  }

  Matrix<Real> at(int64_t row = 0, int64_t col = 0) const { return {matrix_.row(row) + col, matrix_.stride}; }

  void store() const {
    if (copy_ == nullptr) return;
    Loop()(view_.rows(), view_.cols(), elementwise::CopyElement<Real, Bfloat16>{matrix_, view_, false});
  }

 private:
  View view_;
  Matrix<Real> matrix_;
  std::unique_ptr<Real[]> copy_;  // NOLINT(*-avoid-c-arrays)
};

// Calls body.operator()<Real>() with the accumulator type.
template <class Body>
void with_accumulator(DType type, const Body& body) {
  with_type<float>(accumulator_of(type), body);
}

}  // namespace shardbench::cpu
