#include "bench/analysis/exact/devices.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "bench/analysis/links/findings.h"
#include "bench/results/statistics.h"
#include "runtime/rank_names.h"

namespace shardbench {
namespace {

constexpr int kFurtherTimings = 6;

void judge_model(const std::map<uint64_t, std::vector<int>>& camps, const std::vector<std::string>& hosts,
                 Clues& clues) {
  if (camps.size() == 1) return;
  std::vector<int> voters;
  std::vector<int> largest;
  for (const auto& [fingerprint, ranks] : camps) {
    voters.insert(voters.end(), ranks.begin(), ranks.end());
    if (ranks.size() > largest.size()) largest = ranks;
  }
  std::ranges::sort(voters);
  std::vector<int> others;
  std::ranges::set_difference(voters, largest, std::back_inserter(others));
  // One fault can reach all devices of a host, so those alone outvote only each other.
  const bool is_one_hosts =
      hosts_of_ranks(largest, hosts).size() == 1 &&
      std::ranges::count(others, hosts[largest.front()], [&](int rank) { return hosts[rank]; }) == 0;
  if (largest.size() <= others.size() || is_one_hosts) {
    clues.push_back({Clue::Kind::Arithmetic, voters,
                     describe_ranks(voters, hosts) + " give different bits for the same training step"});
    return;
  }
  for (const int rank : others) {
    clues.push_back({Clue::Kind::Arithmetic,
                     {rank},
                     fmt::format("{} gives other bits for a training step than {} devices that agree",
                                 describe_ranks({rank}, hosts), largest.size())});
  }
}

}  // namespace

Clues count_votes(const std::vector<Ballot>& ballots, const std::vector<std::string>& hosts) {
  Clues clues;
  std::map<std::string, std::map<uint64_t, std::vector<int>>> by_model;
  for (int rank = 0; rank < std::ssize(ballots); ++rank) {
    const auto& [model, fingerprint, wrong] = ballots[rank];
    if (wrong.empty()) {
      by_model[model][fingerprint].push_back(rank);
    } else {
      clues.push_back(
          {Clue::Kind::Arithmetic, {rank}, fmt::format("on {}, {}", describe_ranks({rank}, hosts), wrong)});
    }
  }
  for (const auto& [model, camps] : by_model) judge_model(camps, hosts, clues);
  return clues;
}

std::vector<Straggler> find_stragglers(
    const std::vector<std::string>& models, double limit, size_t most,
    const std::function<std::vector<double>(const std::vector<int>&)>& time) {
  std::vector<int> everybody(models.size());
  std::iota(everybody.begin(), everybody.end(), 0);
  const std::vector<double> first = time(everybody);
  std::ranges::stable_sort(everybody, {}, [&](int rank) { return first[rank]; });
  std::map<std::string, std::vector<int>> by_model;  // the fastest first
  for (const int rank : everybody) by_model[models[rank]].push_back(rank);

  std::vector<Straggler> named;
  for (const auto& [model, ranks] : by_model) {
    const int healthy = ranks[(ranks.size() - 1) / 2];
    std::vector<double> usual{first[healthy]};
    std::map<int, double> best;  // of the suspects
    for (auto rank = ranks.rbegin(); best.size() < most && first[*rank] > limit * first[healthy]; ++rank)
      best[*rank] = first[*rank];
    // The two sides take turns, so that a busy moment cannot fall on one alone.
    for (int turn = 0; turn < kFurtherTimings && !best.empty(); ++turn) {
      std::vector<int> suspects;
      suspects.reserve(best.size());
      for (const auto& [rank, seconds] : best) suspects.push_back(rank);
      const std::vector<double> again = time(suspects);
      for (size_t i = 0; i < suspects.size(); ++i) best[suspects[i]] = std::min(best[suspects[i]], again[i]);
      usual.push_back(time({healthy}).front());
      std::erase_if(best, [&](const auto& each) { return each.second <= limit * std::ranges::min(usual); });
    }
    const double median = spread_of(usual).median;
    for (const auto& [rank, seconds] : best) {
      if (seconds > limit * median) named.push_back({rank, seconds, healthy, median});
    }
  }
  return named;
}

}  // namespace shardbench
