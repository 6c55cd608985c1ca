#include "model/inputs.h"

#include <algorithm>
#include <numeric>

#include "kernels/random.h"
#include "model/data.h"

namespace shardbench {
namespace {

Lookup empty_lookup(Compute& compute, int64_t count) {
  return {compute.empty(DType::I32, 1, count, Usage::Inputs),
          compute.empty(DType::I32, 1, count, Usage::Inputs)};
}

void upload(Compute& compute, const std::string& label, const Lookup& lookup,
            const std::vector<int32_t>& ids) {
  std::vector<int32_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return ids[a] < ids[b]; });
  compute.upload(label, lookup.ids, ids);
  compute.upload(label + ".order", lookup.order, order);
}

}  // namespace

Inputs::Inputs(Compute& compute, const Job& job, std::vector<int64_t> tokens, int64_t first_own_row,
               int64_t own_rows)
    : tokens_(std::move(tokens)),
      own_tokens_(tokens_.begin() + first_own_row, tokens_.begin() + first_own_row + own_rows),
      words_(empty_lookup(compute, std::ssize(tokens_))),
      labels_(compute.empty(DType::I32, 1, std::ssize(tokens_), Usage::Inputs)) {
  if (job.dropout > 0) {
    own_token_numbers_ = compute.empty(DType::I64, 1, own_rows, Usage::Inputs);
    compute.upload("inputs.tokens", own_token_numbers_, own_tokens_);
  }
  if (job.model.learned_positions()) {
    own_positions_ = empty_lookup(compute, own_rows);
    std::vector<int32_t> positions(own_rows);
    for (int64_t i = 0; i < own_rows; ++i) positions[i] = static_cast<int32_t>(own_tokens_[i] % job.seq);
    upload(compute, "inputs.positions", own_positions_, positions);
  }
}

int64_t Inputs::load(Compute& compute, const Job& job, int64_t step) const {
  std::vector<int32_t> ids(tokens_.size());
  std::vector<int32_t> labels(tokens_.size());
  for (size_t i = 0; i < tokens_.size(); ++i) {
    ids[i] = token_id(job, step, tokens_[i]);
    labels[i] = token_label(job, step, tokens_[i]);
  }
  upload(compute, "inputs.ids", words_, ids);
  compute.upload("inputs.labels", labels_, labels);
  return std::ssize(labels) - std::count(labels.begin(), labels.end(), kIgnoredLabel);
}

Dropout Inputs::dropout(const Job& job, int64_t step, const std::string& site) const {
  return {job.dropout, random_key(random_bits(job.seed, step), site), own_token_numbers_};
}

Tensor make_rope_table(Compute& compute, const Job& job, const std::vector<int64_t>& tokens) {
  if (job.model.learned_positions()) return {};
  Tensor table =
      compute.empty(accumulator_of(job.dtype), std::ssize(tokens), job.model.head_dim, Usage::Inputs);
  compute.write("inputs.rope", table, rope_table(job, tokens));
  return table;
}

}  // namespace shardbench
