// Typed access to views, for kernels of both backends.
#pragma once

#include <type_traits>

#include "runtime/tensor.h"

#ifdef __CUDACC__
#define SHARDBENCH_HOST_DEVICE __host__ __device__
#else
#define SHARDBENCH_HOST_DEVICE
#endif

namespace shardbench {

// The accumulator type.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;

  Matrix() = default;
  Matrix(T* first, int64_t row_stride) : data(first), stride(row_stride) {}
  Matrix(const View& view) : data(view.data<T>()), stride(view.stride()) {}  // NOLINT(*-explicit-*)

  SHARDBENCH_HOST_DEVICE bool defined() const { return data != nullptr; }
  SHARDBENCH_HOST_DEVICE T* row(int64_t index) const { return data + index * stride; }
  SHARDBENCH_HOST_DEVICE Wide<T> operator()(int64_t r, int64_t c) const { return Wide<T>(row(r)[c]); }
  SHARDBENCH_HOST_DEVICE void set(int64_t r, int64_t c, Wide<T> value, bool accumulate = false) const {
    row(r)[c] = T(accumulate ? (*this)(r, c) + value : value);
  }
};

// Calls body.operator()<T>() with the C++ type of a floating-point dtype. Each backend has its own `Half`.
template <class Half, class Body>
void with_type(DType type, const Body& body) {
  if (type == DType::F64) return body.template operator()<double>();
  if (type == DType::F32) return body.template operator()<float>();
  body.template operator()<Half>();
}

// The same for a type and a wide output.
template <class Half, class Body>
void with_types(DType type, DType output, const Body& body) {
  if (type == DType::BF16 && output == DType::F32) return body.template operator()<Half, float>();
  with_type<Half>(type, [&]<class T>() { body.template operator()<T, T>(); });
}

}  // namespace shardbench
