// Attention one head and one tile of scores at a time. Tiles above the diagonal are never computed.
#include <algorithm>
#include <vector>

#include "kernels/cpu/blas.h"

namespace shardbench::cpu {
namespace {

constexpr int64_t kTile = 128;

// A tile of one head's scores: its first rows in q and k, its first columns there, and its size.
struct Tile {
  int64_t q_row, k_row, q_col, k_col, head;
  int64_t queries, keys;
  bool first_for_queries;
  bool on_diagonal;

  int64_t visible_keys(int64_t query) const { return on_diagonal ? query + 1 : keys; }
};

template <class Visit>
void for_each_tile(const AttentionShape& shape, const View& q, const View& k, const Visit& visit) {
  const int64_t q_length = q.rows() / shape.batch;
  const int64_t k_length = k.rows() / shape.batch;
  const int64_t group = q.cols() / k.cols();
  for (int64_t sequence = 0; sequence < shape.batch; ++sequence) {
    for (int64_t head = 0; head < q.cols() / shape.head_dim; ++head) {
      for (int64_t i = 0; i < q_length; i += kTile) {
        for (int64_t j = 0; j < (shape.causal ? i + 1 : k_length); j += kTile) {
          visit(Tile{sequence * q_length + i, sequence * k_length + j, head * shape.head_dim,
                     head / group * shape.head_dim, head, std::min(kTile, q_length - i),
                     std::min(kTile, k_length - j), j == 0, shape.causal && i == j});
        }
      }
    }
  }
}

template <class Real>
Real score_scale(const AttentionShape& shape) {
  return static_cast<Real>(1 / std::sqrt(static_cast<double>(shape.head_dim)));
}

template <class Real>
void forward(const AttentionForward& call) {
  const int64_t dim = call.shape.head_dim;
  const Widened<Real> q(call.q);
  const Widened<Real> k(call.k);
  const Widened<Real> v(call.v);
  const Widened<Real> out(call.out, Widened<Real>::Content::Ignore);
  const Matrix<Real> log_sum_exp(call.log_sum_exp);
  std::vector<Real> buffer(kTile * kTile);
  const Matrix<Real> scores(buffer.data(), kTile);

  for_each_tile(call.shape, call.q, call.k, [&](const Tile& tile) {
    gemm<Real>(tile.queries, tile.keys, dim, score_scale<Real>(call.shape), q.at(tile.q_row, tile.q_col),
               Form::Plain, k.at(tile.k_row, tile.k_col), Form::Transposed, 0, scores);
    const Matrix<Real> result = out.at(tile.q_row, tile.q_col);
    for (int64_t i = 0; i < tile.queries; ++i) {
      // The output stays normalised: each tile shrinks it by the share that the new keys take.
      Real* row = scores.row(i);
      const int64_t visible = tile.visible_keys(i);
      const Real largest = Solo::max(visible, [&](int64_t j) { return row[j]; });
      const Real total = Solo::sum(visible, [&](int64_t j) { return row[j] = std::exp(row[j] - largest); });
      const Real before = tile.first_for_queries ? -INFINITY : log_sum_exp(tile.q_row + i, tile.head);
      const Real after = log_add_exp(before, largest + std::log(total));
      log_sum_exp.set(tile.q_row + i, tile.head, after);
      const Real new_share = std::exp(largest - after);
      Solo::each(tile.keys, [&](int64_t j) { row[j] = j < visible ? row[j] * new_share : 0; });
      if (tile.first_for_queries) continue;
      const Real old_share = std::exp(before - after);
      Solo::each(dim, [&](int64_t d) { result.row(i)[d] *= old_share; });
    }
    gemm<Real>(tile.queries, dim, tile.keys, 1, scores, Form::Plain, v.at(tile.k_row, tile.k_col),
               Form::Plain, tile.first_for_queries ? 0 : 1, result);
  });
  out.store();
}

template <class Real>
void backward(const AttentionBackward& call) {
  using Content = typename Widened<Real>::Content;
  const int64_t dim = call.shape.head_dim;
  const Real scale = score_scale<Real>(call.shape);
  const Widened<Real> q(call.q);
  const Widened<Real> k(call.k);
  const Widened<Real> v(call.v);
  const Widened<Real> out(call.out);
  const Widened<Real> grad_out(call.grad_out);
  const Widened<Real> grad_q(call.grad_q, Content::Ignore);
  const Widened<Real> grad_k(call.grad_k, Content::Ignore);
  const Widened<Real> grad_v(call.grad_v, Content::Ignore);
  for (const Widened<Real>* sum : {&grad_k, &grad_v}) {
    Loop()(call.k.rows(), call.k.cols(), elementwise::FillElement<Real>{sum->at(), 0});
  }
  const Matrix<Real> log_sum_exp(call.log_sum_exp);
  std::vector<Real> buffer(2 * kTile * kTile);
  const Matrix<Real> weights(buffer.data(), kTile);
  const Matrix<Real> grad_scores(buffer.data() + kTile * kTile, kTile);
  std::vector<Real> out_dot_grad(kTile);

  for_each_tile(call.shape, call.q, call.k, [&](const Tile& tile) {
    const Matrix<Real> queries = q.at(tile.q_row, tile.q_col);
    const Matrix<Real> keys = k.at(tile.k_row, tile.k_col);
    const Matrix<Real> grad = grad_out.at(tile.q_row, tile.q_col);
    const Matrix<Real> result = out.at(tile.q_row, tile.q_col);
    gemm<Real>(tile.queries, tile.keys, dim, scale, queries, Form::Plain, keys, Form::Transposed, 0, weights);
    gemm<Real>(tile.queries, tile.keys, dim, 1, grad, Form::Plain, v.at(tile.k_row, tile.k_col),
               Form::Transposed, 0, grad_scores);
    for (int64_t i = 0; i < tile.queries; ++i) {
      if (tile.first_for_queries) {
        out_dot_grad[i] = Solo::sum(dim, [&](int64_t d) { return result(i, d) * grad(i, d); });
      }
      const Real total = log_sum_exp(tile.q_row + i, tile.head);
      const int64_t visible = tile.visible_keys(i);
      Solo::each(tile.keys, [&](int64_t j) {
        weights.set(i, j, j < visible ? std::exp(weights(i, j) - total) : 0);
        grad_scores.set(i, j, weights(i, j) * (grad_scores(i, j) - out_dot_grad[i]));
      });
    }
    gemm<Real>(tile.keys, dim, tile.queries, 1, weights, Form::Transposed, grad, Form::Plain, 1,
               grad_v.at(tile.k_row, tile.k_col));
    gemm<Real>(tile.keys, dim, tile.queries, scale, grad_scores, Form::Transposed, queries, Form::Plain, 1,
               grad_k.at(tile.k_row, tile.k_col));
    gemm<Real>(tile.queries, dim, tile.keys, scale, grad_scores, Form::Plain, keys, Form::Plain,
               tile.first_for_queries ? 0 : 1, grad_q.at(tile.q_row, tile.q_col));
  });
  for (const Widened<Real>* result : {&grad_q, &grad_k, &grad_v}) result->store();
}

}  // namespace

void run(const AttentionForward& call) {
  with_accumulator(call.q.dtype(), [&]<class Real>() { forward<Real>(call); });
}

void run(const AttentionBackward& call) {
  with_accumulator(call.q.dtype(), [&]<class Real>() { backward<Real>(call); });
}

}  // namespace shardbench::cpu
