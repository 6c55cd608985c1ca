// The CPU's loops for the shared kernels, and its own kernels. All run on the compute stream's thread.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/rowwise.h"
#include "runtime/bfloat16.h"

namespace shardbench::cpu {

struct Loop {
  using Half = Bfloat16;

  template <class Function>
  void operator()(int64_t rows, int64_t cols, const Function function) const {
    for (int64_t r = 0; r < rows; ++r) {
#pragma omp simd
      for (int64_t c = 0; c < cols; ++c) function(r, c);
    }
  }
};

// A team of one thread.
struct Solo {
  static bool leads() { return true; }

  template <class Function>
  static void each(int64_t count, const Function& function) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) function(i);
  }

  template <class Function>
  static auto sum(int64_t count, const Function& function) {
    decltype(function(0)) total = 0;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < count; ++i) total += function(i);
    return total;
  }

  template <class Function>
  static auto max(int64_t count, const Function& function) {
    decltype(function(0)) largest = -INFINITY;
    for (int64_t i = 0; i < count; ++i) largest = function(i) > largest ? function(i) : largest;
    return largest;
  }
};

struct Rows {
  using Half = Bfloat16;

  template <class Function>
  void operator()(int64_t rows, int64_t /*width*/, const Function function) const {
    for (int64_t r = 0; r < rows; ++r) function(Solo(), r);
  }
};

void run(const Matmul& call);
void run(const ColumnSum& call);
void run(const Sum& call);
void run(const Checksum& call);
void run(const NormWeightGradient& call);
void run(const AttentionForward& call);
void run(const AttentionBackward& call);

}  // namespace shardbench::cpu
