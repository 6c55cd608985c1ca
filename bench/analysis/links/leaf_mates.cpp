#include "bench/analysis/links/leaf_mates.h"

#include <algorithm>
#include <cmath>

#include "bench/analysis/links/disjoint_sets.h"

namespace shardbench {
namespace {

// Unless leaves prove to be scattered, the later turns are only for those that have been found.
constexpr int kTurnsAtRandom = 20;
constexpr int kMostTurns = 40;
// So that a mate with a slow NIC of its own does not decide.
constexpr int kTriesInOwnLeaf = 3;
// Speeds that differ by less may be the same.
constexpr double kAlike = 0.07;

struct Seeker {
  End end;
  std::vector<int> candidates;  // the nearest in the job's order first
  std::vector<int> tried;       // in this direction
};

// Whom to try first.
enum class Lead { OwnLeaf, OtherLeaf, Anybody };

class MateSearch {
 public:
  MateSearch(Inquiry& inquiry, const Standards& standards)
      : inquiry_(inquiry),
        map_(inquiry.map()),
        standards_(standards),
        usual_(map_.ranks(), INFINITY),
        is_fast_(2 * usual_.size()),
        met_(usual_.size()),
        leaves_(map_.ranks_by_host().size()) {
    const std::vector<std::vector<MeasuredRoute>> ends = inquiry.routes_by_end();
    for (size_t index = 0; index < ends.size(); ++index) {
      const auto rank = static_cast<int>(index / 2);
      is_fast_[index] = ends[index].empty() || ends[index].front().speed >= bar(rank);
      if (!ends[index].empty())
        usual_[rank] = std::min(usual_[rank], ends[index][ends[index].size() / 2].speed);
    }
    for (const auto& [route, speed] : inquiry.open_links()) {
      if (map_.along_a_rail(route) && speed >= bar(route.from) && is_behind(route.from) &&
          is_as_slow(route.to, usual_[route.from]))
        join(route);
    }
    for (int rank = 0; rank < map_.ranks(); ++rank) {
      for (const End end : {End{rank, true}, End{rank, false}}) {
        if (!is_fast_[end.index()])
          seekers_.push_back({end, candidates_for(rank, ends[end.index()].front().speed)});
      }
    }
  }

  std::set<int> run() {
    for (int turn = 0; turn < kMostTurns; ++turn) {
      if (!take_turn(turn < kTurnsAtRandom || is_scattered_ ? Lead::Anybody : Lead::OtherLeaf)) break;
    }
    std::set<int> undecided;
    for (const Seeker& seeker : seekers_) {
      if (is_decided(seeker)) continue;
      for (const int rank : map_.ranks_beside(seeker.end.rank)) {
        if (is_as_slow(rank, usual_[seeker.end.rank])) undecided.insert(rank);
      }
    }
    return undecided;
  }

 private:
  double bar(int rank) const { return standards_.of_rank(rank).bar(); }
  // Most of its routes are slow.
  bool is_behind(int rank) const { return usual_[rank] < bar(rank); }
  bool is_as_slow(int rank, double speed) const { return std::abs(usual_[rank] / speed - 1) < kAlike; }
  bool has_met_a_mate(int rank) const {
    return is_fast_[End{rank, true}.index()] && is_fast_[End{rank, false}.index()];
  }
  int leaf_of(int rank) const { return leaves_.name_of(map_.host_of(rank)); }
  bool has_leaf(int rank) const { return leaves_.size_of(map_.host_of(rank)) > 1; }

  // By a fast route.
  void join(const Direction& route) {
    constexpr int kLargestLeaf = 128;
    const auto [a, b] = std::minmax({map_.host_of(route.from), map_.host_of(route.to)});
    leaves_.join(a, b);
    is_scattered_ =
        is_scattered_ || b - a > std::min(kLargestLeaf, static_cast<int>(map_.ranks_by_host().size()) / 4);
  }

  // Slow partners may have lowered its median route, and a mate with a slow NIC may be its best.
  std::vector<int> candidates_for(int rank, double best) const {
    std::vector<int> candidates;
    for (const int other : map_.ranks_by_rail()[map_.rail_of(rank)]) {
      if (is_behind(other) && (is_as_slow(other, usual_[rank]) || is_as_slow(other, best)) &&
          inquiry_.covers({rank, other}))
        candidates.push_back(other);
    }
    std::ranges::stable_sort(candidates, {},
                             [&](int other) { return std::abs(map_.host_of(other) - map_.host_of(rank)); });
    return candidates;
  }

  // One end searches for all of its host that are as slow. Once it has found the leaf, they follow.
  bool waits(const End& end) const {
    if (has_leaf(end.rank)) return false;
    for (const int rank : map_.ranks_beside(end.rank)) {
      for (const End other : {End{rank, true}, End{rank, false}}) {
        if (other.index() < end.index() && !is_fast_[other.index()] && is_as_slow(rank, usual_[end.rank]))
          return true;
      }
    }
    return false;
  }

  // The most promising first. One failure rules out another leaf.
  std::vector<int> untried(const Seeker& seeker, Lead weakest) const {
    const int own = leaf_of(seeker.end.rank);
    const std::vector<int>& met = met_[seeker.end.rank];
    std::set<int> ruled_out;
    for (const int rank : met) {
      if (has_met_a_mate(rank)) ruled_out.insert(leaf_of(rank));
    }
    const auto in_own_leaf = std::ranges::count(seeker.tried, own, [&](int rank) { return leaf_of(rank); });
    if (waits(seeker.end)) return {};
    const auto lead = [&](int rank) {
      if (leaf_of(rank) == own) return Lead::OwnLeaf;
      return has_leaf(rank) && has_met_a_mate(rank) ? Lead::OtherLeaf : Lead::Anybody;
    };
    std::vector<int> ranks;
    std::ranges::copy_if(seeker.candidates, std::back_inserter(ranks), [&](int rank) {
      if (lead(rank) == Lead::OwnLeaf)
        return in_own_leaf < kTriesInOwnLeaf && std::ranges::count(seeker.tried, rank) == 0;
      return lead(rank) <= weakest && std::ranges::count(met, rank) == 0 &&
             !ruled_out.contains(leaf_of(rank));
    });
    std::ranges::stable_sort(ranks, {}, lead);
    return ranks;
  }

  // Once a quarter of all pairs have met, a leaf of eight has stayed hidden with a chance of 1 in 3,000.
  bool is_decided(const Seeker& seeker) const {
    return untried(seeker, Lead::OtherLeaf).empty() &&
           (!is_scattered_ || untried(seeker, Lead::Anybody).size() <= 3 * met_[seeker.end.rank].size());
  }

  // False if nobody is left to try.
  bool take_turn(Lead weakest) {
    QuietTurn turn(map_);
    std::ranges::stable_sort(seekers_, {},
                             [&](const Seeker& seeker) { return met_[seeker.end.rank].size(); });
    for (Seeker& seeker : seekers_) {
      for (const int partner : turn.is_full() ? std::vector<int>() : untried(seeker, weakest)) {
        if (!turn.add(seeker.end.with(partner))) continue;
        seeker.tried.push_back(partner);
        break;
      }
    }
    if (turn.routes().empty()) return false;
    for (size_t i = 0; const double speed : inquiry_.measure(turn.routes(), true)) {
      const auto [from, to] = turn.routes()[i++];
      // A near miss may be a mate's bad luck, and rules nothing out.
      if (speed < (1 - kAlike / 2) * bar(from)) {
        met_[from].push_back(to);
        met_[to].push_back(from);
      }
      if (speed < bar(from)) continue;
      join({from, to});
      is_fast_[End{from, true}.index()] = is_fast_[End{to, false}.index()] = true;
    }
    std::erase_if(seekers_, [&](const Seeker& seeker) { return is_fast_[seeker.end.index()]; });
    return true;
  }

  Inquiry& inquiry_;
  const RouteMap& map_;
  const Standards& standards_;
  std::vector<double> usual_;          // by rank: its median route's speed, in the slower direction
  std::vector<bool> is_fast_;          // by End::index(): its best route is
  std::vector<std::vector<int>> met_;  // by rank: those that have proved to be no mates
  DisjointSets leaves_;                // of hosts
  bool is_scattered_ = false;          // the job's order is not that of the leaves, so a mate may be anybody
  std::vector<Seeker> seekers_;
};

}  // namespace

std::set<int> seek_leaf_mates(Inquiry& inquiry, const Standards& standards) {
  return MateSearch(inquiry, standards).run();
}

}  // namespace shardbench
