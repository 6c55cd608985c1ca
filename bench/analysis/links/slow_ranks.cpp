#include "bench/analysis/links/slow_ranks.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bench/analysis/links/diagnosis.h"
#include "bench/analysis/links/leaf_mates.h"
#include "kernels/random.h"
#include "runtime/rank_names.h"

namespace shardbench {
namespace {

constexpr size_t kKnownPartners = 3;
constexpr size_t kPartnersInASample = 7;

enum class Cause {
  Itself,
  ItsOnlyLink,  // with one partner, there is no telling which end it is
  Shared,       // its partners are slow too, or may all be beyond a slow uplink
};

struct SlowRanks {
  std::vector<int> ranks;  // one, or all of a host
  Cause cause = Cause::Itself;
  Doubt doubt;
};

// The ranks whose best route is slow.
class RankScreen {
 public:
  RankScreen(const Inquiry& inquiry, const Standards& standards, const std::set<int>& undecided)
      : inquiry_(inquiry),
        map_(inquiry.map()),
        standards_(standards),
        undecided_(undecided),
        ends_(inquiry.routes_by_end()) {}

  std::vector<SlowRanks> suspects() const {
    std::vector<SlowRanks> all;
    for (const std::vector<int>& host : map_.ranks_by_host()) {
      std::vector<End> slow;
      for (const int rank : host) {
        const End worse = std::ranges::min({End{rank, true}, End{rank, false}}, {},
                                           [&](const End& end) { return share_of_bar(end); });
        if (share_of_bar(worse) < 1) slow.push_back(worse);
      }
      std::vector<SlowRanks> own(slow.size());
      std::ranges::transform(slow, own.begin(), [&](const End& end) { return suspect(end); });
      if (own.size() < host.size()) {
        std::ranges::move(own, std::back_inserter(all));
        continue;
      }
      // If even the best of them is slow, all are.
      const auto best = std::ranges::max_element(slow, {}, [&](const End& end) { return share_of_bar(end); });
      SlowRanks& whole = all.emplace_back(own[best - slow.begin()]);
      whole.ranks = host;
      if (whole.cause != Cause::ItsOnlyLink) {
        const bool is_shared =
            2 * std::ranges::count(own, Cause::Shared, &SlowRanks::cause) >= std::ssize(own);
        whole.cause = is_shared ? Cause::Shared : Cause::Itself;
      }
    }
    return all;
  }

 private:
  double share_of_bar(const End& end) const {
    const std::vector<MeasuredRoute>& routes = ends_[end.index()];
    return routes.empty() ? INFINITY : routes.front().speed / standards_.of_rank(end.rank).bar();
  }
  bool is_good(const End& end) const { return !inquiry_.is_explained(end.rank) && share_of_bar(end) >= 1; }

  // NVLink carries a rack's own traffic, so its NICs never meet those under the same leaf switch.
  bool is_like_its_rack(const End& end) const {
    int peers = 0;
    int slow = 0;
    for (const int rank : map_.ranks_by_rail()[map_.rail_of(end.rank)]) {
      if (rank == end.rank || map_.node_of(rank) != map_.node_of(end.rank)) continue;
      ++peers;
      slow += is_good({rank, end.sends}) ? 0 : 1;
    }
    return !inquiry_.inside() && 2 * slow > peers;
  }

  SlowRanks suspect(const End& end) const {
    const std::vector<MeasuredRoute>& measured = ends_[end.index()];
    SlowRanks slow{{end.rank}, Cause::Itself, {with_good_partners(end), standards_.of_rank(end.rank)}};
    const bool stays_in_its_host = std::ranges::all_of(measured, [&](const MeasuredRoute& each) {
      return map_.host_of(each.route.from) == map_.host_of(each.route.to);
    });
    if (measured.size() == 1 && slow.doubt.routes.size() <= 1) {
      slow.cause = Cause::ItsOnlyLink;
    } else if (undecided_.contains(end.rank) || is_like_its_rack(end) ||
               (slow.doubt.routes.empty() && !stays_in_its_host)) {
      slow.cause = Cause::Shared;
    }
    if (slow.doubt.routes.empty()) slow.doubt.routes = {measured.front().route};
    return slow;
  }

  // The fastest first. A sample also gets new ones, since its few may all have taken one bad cable.
  Routes with_good_partners(const End& end) const {
    Routes routes;
    const auto consider = [&](const Direction& route) {
      if (inquiry_.covers(route) && is_good(end.across(route)) && std::ranges::count(routes, route) == 0)
        routes.push_back(route);
    };
    for (const MeasuredRoute& each : ends_[end.index()]) {
      if (routes.size() < kKnownPartners) consider(each.route);
    }
    const std::vector<int>& rail = map_.ranks_by_rail()[map_.rail_of(end.rank)];
    const uint64_t first = random_bits(0, end.rank) % rail.size();
    for (size_t i = 0; map_.is_sampled() && i < rail.size() && routes.size() < kPartnersInASample; ++i)
      consider(end.with(rail[(first + i) % rail.size()]));
    return routes;
  }

  const Inquiry& inquiry_;
  const RouteMap& map_;
  const Standards& standards_;
  const std::set<int>& undecided_;
  std::vector<std::vector<MeasuredRoute>> ends_;
};

void name_confirmed(Inquiry& inquiry, const std::vector<std::pair<SlowRanks, Proof>>& confirmed) {
  const std::vector<std::string>& hosts = inquiry.map().hosts();
  Routes links;
  std::map<Direction, std::string> evidence;
  std::vector<int> sharing;
  std::string example;
  for (const auto& [slow, proof] : confirmed) {
    if (slow.cause == Cause::Itself) {
      inquiry.name_slow(slow.ranks == inquiry.map().ranks_beside(slow.ranks.front()) ? "host" : "device",
                        slow.ranks, proof.text);
    } else if (slow.cause == Cause::ItsOnlyLink) {
      evidence[links.emplace_back(proof.route)] = proof.text;
    } else {
      sharing.insert(sharing.end(), slow.ranks.begin(), slow.ranks.end());
      example = proof.text;
    }
  }
  for (const auto& [what, ranks, route] : blame_routes(links, inquiry.map()))
    inquiry.name_slow(what, ranks, evidence.at(route));
  if (sharing.empty()) return;
  std::ranges::sort(sharing);
  inquiry.name("uplink", sharing,
               fmt::format("every link of {} is slow {}, and the cause may be a switch: {}",
                           describe_ranks(sharing, hosts), inquiry.where(), example));
}

}  // namespace

void name_slow_ranks(Inquiry& inquiry, const Standards& standards) {
  const std::set<int> undecided =
      inquiry.map().is_sampled() && !inquiry.inside() ? seek_leaf_mates(inquiry, standards) : std::set<int>();
  std::vector<std::pair<SlowRanks, Proof>> confirmed;
  for (int pass = 0;; ++pass) {
    const std::vector<SlowRanks> suspects = RankScreen(inquiry, standards, undecided).suspects();
    if (suspects.empty()) break;
    if (pass == kMostPasses) {
      inquiry.unsettle();
      break;
    }
    inquiry.confirm_into(confirmed, suspects, &SlowRanks::doubt);
  }
  name_confirmed(inquiry, confirmed);
}

}  // namespace shardbench
