#include "reference/router.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "model/data.h"

namespace shardbench::reference {
namespace {

std::vector<int32_t> top_experts(std::span<const double> logits, int64_t top_k) {
  std::vector<int32_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  order.resize(top_k);
  return order;
}

}  // namespace

Router::Router(const Job& job, int64_t layer, const std::vector<double>& logits,
               const std::vector<int32_t>& pinned)
    : tokens_(job.global_tokens()),
      experts_(job.model.experts.count),
      top_k_(job.model.experts.top_k),
      tokens_per_microbatch_(tokens_ / job.microbatches),
      normalize_(job.model.experts.normalize),
      choices_(pinned),
      kept_(tokens_ * top_k_, true) {
  for (int64_t token = 0; token < tokens_; ++token) {
    const std::span<const double> row = std::span(logits).subspan(token * experts_, experts_);
    double total = 0;
    for (const double logit : row) total += std::exp(logit);
    for (const double logit : row) probabilities_.push_back(std::exp(logit) / total);
    if (!pinned.empty()) continue;
    const std::vector<int32_t> chosen = job.routing.kind == RoutingKind::Learned
                                            ? top_experts(row, top_k_)
                                            : synthetic_experts(job, layer, token);
    choices_.insert(choices_.end(), chosen.begin(), chosen.end());
  }
  apply_capacity(job);
  weigh_balance(job);
}

// Each data rank's microbatch has the capacity to itself, and its tokens claim it in the order of its rows.
void Router::apply_capacity(const Job& job) {
  const std::optional<int64_t> capacity = job.expert_capacity();
  if (!capacity) return;
  const Layout& layout = job.layout;
  for (int microbatch = 0; microbatch < job.microbatches; ++microbatch) {
    for (int rank = 0; rank < layout.data_ranks(); ++rank) {
      const DataRank where{rank / layout.context_ranks(), rank / layout.ulysses % layout.ring,
                           rank % layout.ulysses};
      std::vector<int64_t> claimed(experts_);
      for (const int64_t token : local_tokens(job, microbatch, where)) {
        for (int64_t i = 0; i < top_k_; ++i) {
          kept_[token * top_k_ + i] = claimed[choice(token, i)]++ < *capacity;
        }
      }
    }
  }
}

// experts x the sum over experts of (choices per token) x (mean probability), averaged over microbatches.
void Router::weigh_balance(const Job& job) {
  const auto group = static_cast<double>(tokens_per_microbatch_);
  const double per_choice =
      job.routing.aux_loss * static_cast<double>(experts_) / (group * group) / job.microbatches;
  balance_slopes_.resize(job.microbatches * experts_);
  for (int64_t token = 0; token < tokens_; ++token) {
    const int64_t row = token / tokens_per_microbatch_ * experts_;
    for (int64_t i = 0; i < top_k_; ++i) balance_slopes_[row + choice(token, i)] += per_choice;
  }
  for (int64_t token = 0; token < tokens_; ++token) {
    const int64_t row = token / tokens_per_microbatch_ * experts_;
    for (int64_t e = 0; e < experts_; ++e) balance_loss_ += balance_slopes_[row + e] * probability(token, e);
  }
}

double Router::divisor(int64_t token) const {
  double total = 0;
  for (int64_t i = 0; i < top_k_; ++i) total += probability(token, choice(token, i));
  return normalize_ ? total : 1;
}

std::vector<double> Router::weights_of(int64_t expert) const {
  std::vector<double> weights(tokens_);
  for (int64_t token = 0; token < tokens_; ++token) {
    for (int64_t i = 0; i < top_k_; ++i) {
      if (choice(token, i) == expert && kept_[token * top_k_ + i]) {
        weights[token] = probability(token, expert) / divisor(token);
      }
    }
  }
  return weights;
}

std::vector<double> Router::logit_gradients(const std::vector<std::vector<double>>& grad_weights) const {
  std::vector<double> gradients;
  for (int64_t token = 0; token < tokens_; ++token) {
    const auto slopes = balance_slopes_.begin() + token / tokens_per_microbatch_ * experts_;
    std::vector<double> by_probability(slopes, slopes + experts_);
    const double total = divisor(token);
    for (int64_t i = 0; i < top_k_; ++i) {
      if (!kept_[token * top_k_ + i]) continue;
      const int32_t expert = choice(token, i);
      const double grad = grad_weights[expert][token];
      by_probability[expert] += grad / total;
      for (int64_t j = 0; normalize_ && j < top_k_; ++j) {
        by_probability[choice(token, j)] -= grad * probability(token, expert) / (total * total);
      }
    }
    double mean = 0;
    for (int64_t e = 0; e < experts_; ++e) mean += probability(token, e) * by_probability[e];
    for (int64_t e = 0; e < experts_; ++e) {
      gradients.push_back(probability(token, e) * (by_probability[e] - mean));
    }
  }
  return gradients;
}

}  // namespace shardbench::reference
