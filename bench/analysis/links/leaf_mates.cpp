#include "bench/analysis/links/leaf_mates.h"

#include <algorithm>
#include <cmath>

#include "bench/analysis/links/disjoint_sets.h"

namespace shardbench {
namespace {

// In the first turns anybody that is as slow is tried, and later only the leaves that have been found.
constexpr int kTurnsAtRandom = 16;
constexpr int kMostTurns = 48;
// So that a mate with a slow NIC of its own does not decide.
constexpr int kTriesInOwnLeaf = 3;
// Speeds that differ by less may be the same.
constexpr double kAlike = 0.07;

struct Seeker {
  End end;
  std::vector<int> candidates;  // the nearest in the job's order first
  std::vector<int> tried;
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
          is_behind(route.to))
        leaves_.join(map_.host_of(route.from), map_.host_of(route.to));
    }
    for (int rank = 0; rank < map_.ranks(); ++rank) {
      for (const End end : {End{rank, true}, End{rank, false}}) {
        if (!is_fast_[end.index()])
          seekers_.push_back({end, candidates_for(rank, ends[end.index()].front().speed)});
      }
    }
  }

  std::set<int> run() {
    for (int turn = 0;
         turn < kMostTurns && take_turn(turn < kTurnsAtRandom ? Lead::Anybody : Lead::OtherLeaf);)
      ++turn;
    std::set<int> undecided;
    for (const Seeker& seeker : seekers_) {
      if (!untried(seeker, Lead::OtherLeaf).empty()) undecided.insert(seeker.end.rank);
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
    std::multiset<int> tried;
    for (const int rank : seeker.tried) {
      if (leaf_of(rank) == own || has_met_a_mate(rank)) tried.insert(leaf_of(rank));
    }
    if (tried.count(own) >= kTriesInOwnLeaf || waits(seeker.end)) return {};
    const auto lead = [&](int rank) {
      if (leaf_of(rank) == own) return Lead::OwnLeaf;
      return has_leaf(rank) && has_met_a_mate(rank) ? Lead::OtherLeaf : Lead::Anybody;
    };
    std::vector<int> ranks;
    std::ranges::copy_if(seeker.candidates, std::back_inserter(ranks), [&](int rank) {
      return std::ranges::count(seeker.tried, rank) == 0 && lead(rank) <= weakest &&
             (lead(rank) == Lead::OwnLeaf || !tried.contains(leaf_of(rank)));
    });
    std::ranges::stable_sort(ranks, {}, lead);
    return ranks;
  }

  // False if nobody is left to try.
  bool take_turn(Lead weakest) {
    QuietTurn turn(map_);
    std::ranges::stable_sort(seekers_, {}, [](const Seeker& seeker) { return seeker.tried.size(); });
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
      if (speed < std::min(bar(from), (1 + kAlike) * std::max(usual_[from], usual_[to]))) continue;
      leaves_.join(map_.host_of(from), map_.host_of(to));
      if (speed >= bar(from)) is_fast_[End{from, true}.index()] = is_fast_[End{to, false}.index()] = true;
    }
    std::erase_if(seekers_, [&](const Seeker& seeker) { return is_fast_[seeker.end.index()]; });
    return true;
  }

  Inquiry& inquiry_;
  const RouteMap& map_;
  const Standards& standards_;
  std::vector<double> usual_;  // by rank: its median route's speed, in the slower direction
  std::vector<bool> is_fast_;  // by End::index(): its best route is
  DisjointSets leaves_;        // of hosts
  std::vector<Seeker> seekers_;
};

}  // namespace

std::set<int> seek_leaf_mates(Inquiry& inquiry, const Standards& standards) {
  return MateSearch(inquiry, standards).run();
}

}  // namespace shardbench
