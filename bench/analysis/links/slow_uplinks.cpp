#include "bench/analysis/links/slow_uplinks.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "bench/analysis/links/disjoint_sets.h"
#include "bench/results/statistics.h"
#include "kernels/random.h"
#include "runtime/rank_names.h"

namespace shardbench {
namespace {

constexpr size_t kWaysOut = 3;
// With fewer, chance could slow most of a rank's.
constexpr size_t kFewestLoadedRoutes = 16;

// Of one rail.
struct Island {
  std::vector<int> ranks;
  std::vector<int> mainland;  // the largest group, if that is small enough to be the one at fault
  Doubt doubt;
};

// The groups that no fast link joins to the largest one of their rail.
std::vector<Island> find_islands(const Inquiry& inquiry, const Standards& standards) {
  const RouteMap& map = inquiry.map();
  DisjointSets groups(map.ranks());
  std::vector<MeasuredRoute> slow;
  for (const MeasuredRoute& link : inquiry.open_links()) {
    if (!map.along_a_rail(link.route)) continue;
    if (link.speed >= standards.of_route(link.route).bar()) {
      groups.join(link.route.from, link.route.to);
    } else {
      slow.push_back(link);
    }
  }
  std::ranges::stable_sort(slow, std::greater(), &MeasuredRoute::speed);
  std::map<std::pair<int, int>, Routes> ways;  // between two groups, the fastest first
  for (const auto& [route, speed] : slow)
    ways[std::minmax({groups.name_of(route.from), groups.name_of(route.to)})].push_back(route);

  std::vector<Island> islands;
  for (const std::vector<int>& rail : map.ranks_by_rail()) {
    std::map<int, std::vector<int>> members;
    for (const int rank : rail) members[groups.name_of(rank)].push_back(rank);
    const int largest =
        groups.name_of(std::ranges::max(rail, {}, [&](int rank) { return groups.size_of(rank); }));
    const std::vector<int>& mainland = members.at(largest);
    for (const auto& [name, ranks] : members) {
      if (name == largest || ranks.size() == 1) continue;
      Routes routes = ways[std::minmax({name, largest})];
      const Direction unmeasured{ranks.front(), mainland[random_bits(0, name) % mainland.size()]};
      if (routes.empty() && inquiry.covers(unmeasured)) routes = {unmeasured};
      if (routes.empty()) continue;
      routes.resize(std::min(routes.size(), kWaysOut));
      islands.push_back({ranks,
                         2 * ranks.size() > mainland.size() ? mainland : std::vector<int>(),
                         {routes, standards.of_route(routes.front())}});
    }
  }
  return islands;
}

// A leaf switch that serves several rails makes an island on each.
void name_islands(Inquiry& inquiry, const std::vector<std::pair<Island, Proof>>& confirmed) {
  const RouteMap& map = inquiry.map();
  DisjointSets hosts(map.ranks_by_host().size());
  for (const auto& [island, proof] : confirmed) {
    for (const int rank : island.ranks) hosts.join(map.host_of(island.ranks.front()), map.host_of(rank));
  }
  struct Path {
    std::set<int> ranks, mainland;
    std::string evidence;
  };
  std::map<int, Path> paths;
  for (const auto& [island, proof] : confirmed) {
    Path& path = paths[hosts.name_of(map.host_of(island.ranks.front()))];
    path.ranks.insert(island.ranks.begin(), island.ranks.end());
    path.mainland.insert(island.mainland.begin(), island.mainland.end());
    path.evidence = proof.text;
  }
  const auto describe = [&](const std::set<int>& ranks) {
    return ranks.empty() ? "the other hosts" : describe_ranks({ranks.begin(), ranks.end()}, map.hosts());
  };
  for (auto& [name, path] : paths) {
    std::string text = fmt::format("the path between {} and {} is slow on the network: {}",
                                   describe(path.ranks), describe(path.mainland), path.evidence);
    path.ranks.merge(path.mainland);
    inquiry.name("uplink", {path.ranks.begin(), path.ranks.end()}, std::move(text));
  }
}

// The ranks with half of their routes below `bar`, if they are a few, two of them have three quarters, and
// the others have hardly any.
std::vector<int> crowded_ranks(const RouteMap& map, const std::vector<MeasuredRoute>& loaded,
                               const std::function<double(const Direction&)>& bar) {
  std::vector<size_t> all(map.ranks());
  std::vector<size_t> slow(map.ranks());
  for (const auto& [route, speed] : loaded) {
    for (const int rank : {route.from, route.to}) {
      ++all[rank];
      slow[rank] += speed < bar(route) ? 1 : 0;
    }
  }
  const auto has_quarters = [&](int rank, size_t quarters) {
    return all[rank] >= kFewestLoadedRoutes && 4 * slow[rank] >= quarters * all[rank];
  };
  const auto is_crowded = [&](int rank) { return has_quarters(rank, 2); };
  size_t others = 0;
  size_t slow_others = 0;
  for (const auto& [route, speed] : loaded) {
    if (is_crowded(route.from) || is_crowded(route.to)) continue;
    ++others;
    slow_others += speed < bar(route) ? 1 : 0;
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < map.ranks(); ++rank) {
    if (is_crowded(rank)) ranks.push_back(rank);
  }
  const bool stand_out = std::ranges::count_if(ranks, [&](int rank) { return has_quarters(rank, 3); }) >= 2 &&
                         4 * std::ssize(ranks) <= map.ranks() && 16 * slow_others <= others;
  return stand_out ? ranks : std::vector<int>();
}

}  // namespace

void name_slow_uplinks(Inquiry& inquiry, const Standards& standards) {
  std::vector<std::pair<Island, Proof>> confirmed;
  for (int pass = 0; pass < kMostPasses; ++pass) {
    const std::vector<Island> islands = find_islands(inquiry, standards);
    if (islands.empty()) break;
    inquiry.confirm_into(confirmed, islands, &Island::doubt);
  }
  name_islands(inquiry, confirmed);
}

void name_narrow_uplinks(Inquiry& inquiry, const Standards& standards, const RouteTable<double>& loaded) {
  const RouteMap& map = inquiry.map();
  std::vector<MeasuredRoute> routes;
  std::vector<double> all;
  loaded.for_each([&](const Direction& route, double speed) {
    if (!map.along_a_rail(route) || inquiry.is_explained(route.from) || inquiry.is_explained(route.to))
      return;
    routes.push_back({route, speed});
    all.push_back(speed);
  });
  if (routes.empty()) return;
  const double typical = spread_of(all).median;
  std::vector<int> ranks =
      crowded_ranks(map, routes, [&](const Direction& route) { return standards.of_route(route).bar(); });
  // An oversubscribed network slows everybody, but not that unevenly.
  if (ranks.empty())
    ranks = crowded_ranks(map, routes, [&](const Direction& /*route*/) { return kBrokenShare * typical; });
  if (ranks.empty()) return;
  std::vector<double> theirs;
  for (const auto& [route, speed] : routes) {
    if (std::ranges::binary_search(ranks, route.from) || std::ranges::binary_search(ranks, route.to))
      theirs.push_back(speed);
  }
  std::string text = fmt::format("most links of {} are slow while all hosts send: {}, against {} elsewhere",
                                 describe_ranks(ranks, map.hosts()), inquiry.shown(spread_of(theirs).median),
                                 inquiry.shown(typical));
  inquiry.name("uplink", std::move(ranks), std::move(text));
}

}  // namespace shardbench
