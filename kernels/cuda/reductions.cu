// Sums in two stages through scratch memory. Atomics would be shorter, but their order changes from run to
// run, and replicas must agree to the bit.
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/terms.h"

namespace shardbench::cuda {
namespace {

constexpr int64_t kMostPartials = 1024;
constexpr int64_t kFewestTermsPerBlock = 4096;
constexpr int64_t kFewestRowsPerPartial = 16;

// Row `part` of `out` gets the column sums of that part of the rows.
template <class Term, class Out>
struct ColumnPartial {
  Term term;
  int64_t rows, rows_per_part;
  Matrix<Out> out;
  bool accumulate;

  __device__ void operator()(int64_t part, int64_t c) const {
    Wide<Out> total = 0;
    for (int64_t r = part * rows_per_part; r < (part + 1) * rows_per_part && r < rows; ++r) {
      total += term(r, c);
    }
    out.set(part, c, total, accumulate);
  }
};

template <class Out, class Term>
void sum_rows(const Context& context, int64_t rows, int64_t cols, const Term& term, Matrix<Out> out,
              bool accumulate) {
  using Real = Wide<Out>;
  if (cols == 0) return;
  const int64_t fitting = Context::kScratchBytes / (cols * static_cast<int64_t>(sizeof(Real)));
  require(fitting > 0, "a column sum's rows are too long for its scratch memory");
  const int64_t rows_per_part =
      std::max(kFewestRowsPerPartial, ceil_div(rows, std::min(fitting, kMostPartials)));
  const int64_t parts = ceil_div(rows, rows_per_part);
  const Matrix<Real> partials(reinterpret_cast<Real*>(context.scratch), cols);
  const Loop loop{context.stream};
  loop(parts, cols, ColumnPartial<Term, Real>{term, rows, rows_per_part, partials, false});
  loop(1, cols, ColumnPartial<Matrix<Real>, Out>{partials, parts, parts, out, accumulate});
}

template <class Term, class Total>
struct RangePartial {
  Term term;
  int64_t count, terms_per_part;
  Total* out;
  bool accumulate;

  __device__ void operator()(const Block& /*team*/, int64_t part) const {
    const int64_t first = part * terms_per_part;
    const int64_t length = count - first < terms_per_part ? count - first : terms_per_part;
    const Total total = Block::sum(length, [&](int64_t i) { return term(first + i); });
    if (Block::leads()) out[part] = accumulate ? out[part] + total : total;
  }
};

template <class Total>
struct StoredTerm {
  const Total* values;

  __device__ Total operator()(int64_t i) const { return values[i]; }
};

template <class Total, class Term>
void sum_all(const Context& context, int64_t count, const Term& term, Total* out, bool accumulate) {
  const int64_t terms_per_part = std::max(kFewestTermsPerBlock, ceil_div(count, kMostPartials));
  const int64_t parts = ceil_div(count, terms_per_part);
  auto* partials = reinterpret_cast<Total*>(context.scratch);
  const Rows loop{context.stream};
  loop(parts, std::min(count, terms_per_part),
       RangePartial<Term, Total>{term, count, terms_per_part, partials, false});
  loop(1, parts, RangePartial<StoredTerm<Total>, Total>{{partials}, parts, parts, out, accumulate});
}

}  // namespace

void run(const Context& context, const ColumnSum& call) {
  with_types<Loop::Half>(call.x.dtype(), call.out.dtype(), [&]<class T, class Out>() {
    sum_rows<Out>(context, call.x.rows(), call.x.cols(), Matrix<T>(call.x), call.out, call.accumulate);
  });
}

void run(const Context& context, const NormWeightGradient& call) {
  with_types<Loop::Half>(call.x.dtype(), call.out.dtype(), [&]<class T, class Out>() {
    sum_rows<Out>(context, call.statistics.size() / 2, call.out.size(), norm_weight_term<T>(call), call.out,
                  call.accumulate);
  });
}

void run(const Context& context, const Sum& call) {
  with_type<Loop::Half>(call.x.dtype(), [&]<class T>() {
    sum_all(context, call.x.size(), SumTerm<T>{call.x, call.term}, call.out.data<double>(), call.accumulate);
  });
}

void run(const Context& context, const Checksum& call) {
  sum_all(context, call.x.bytes() / 2, ChecksumTerm{call.x.data<std::uint16_t>()}, call.out.data<uint64_t>(),
          false);
}

}  // namespace shardbench::cuda
