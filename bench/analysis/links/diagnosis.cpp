#include "bench/analysis/links/diagnosis.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "runtime/rank_names.h"

namespace shardbench {

std::set<int> common_ends(const Routes& routes) {
  std::map<int, std::set<int>> partners;
  for (const auto& [from, to] : routes) {
    partners[from].insert(to);
    partners[to].insert(from);
  }
  std::set<int> ends;
  for (const auto& entry : partners) {
    const std::set<int>& own = entry.second;
    const auto has_fewer = [&](int partner) { return partners.at(partner).size() < own.size(); };
    if (2 * std::ranges::count_if(own, has_fewer) > std::ssize(own)) ends.insert(entry.first);
  }
  return ends;
}

std::string describe_route(const Direction& route, const std::vector<std::string>& hosts) {
  return fmt::format("from {} to {}", describe_ranks({route.from}, hosts), describe_ranks({route.to}, hosts));
}

std::string describe_culprit(const std::string& what, const std::vector<int>& ranks,
                             const std::vector<std::string>& hosts) {
  if (what == "host") return "host " + hosts[ranks.front()];
  return (what == "link" ? "the link of " : "") + describe_ranks(ranks, hosts);
}

std::vector<Culprit> blame_routes(const Routes& routes, const RouteMap& map) {
  const std::set<int> ends = common_ends(routes);
  std::vector<Culprit> culprits;
  std::map<std::tuple<std::string, int, int>, size_t> places;
  const auto blame = [&](const std::string& what, std::pair<int, int> key, const std::vector<int>& ranks,
                         const Direction& route) {
    const auto [place, is_new] = places.try_emplace({what, key.first, key.second}, culprits.size());
    if (is_new) culprits.push_back({what, {}, route});
    std::vector<int>& known = culprits[place->second].ranks;
    for (const int rank : ranks) {
      if (!std::ranges::binary_search(known, rank)) known.insert(std::ranges::lower_bound(known, rank), rank);
    }
  };
  for (const Direction& route : routes) {
    for (const int rank : {route.from, route.to}) {
      if (!ends.contains(rank)) continue;
      const std::vector<int>& host = map.ranks_beside(rank);
      if (std::ranges::all_of(host, [&](int each) { return ends.contains(each); })) {
        blame("host", {host.front(), 0}, host, route);
      } else {
        blame("device", {rank, 0}, {rank}, route);
      }
    }
    if (ends.contains(route.from) || ends.contains(route.to)) continue;
    blame("link", std::minmax({map.host_of(route.from), map.host_of(route.to)}), {route.from, route.to},
          route);
  }
  return culprits;
}

size_t healthy_among(const std::vector<double>& values) {
  std::vector<size_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t index) { return values[index]; });
  return order[(values.size() - 1) / 4];
}

}  // namespace shardbench
