#include "bench/analysis/links/link_screen.h"

#include <algorithm>
#include <array>

#include "bench/analysis/links/diagnosis.h"
#include "bench/analysis/links/disjoint_sets.h"
#include "bench/results/statistics.h"

namespace shardbench {

LinkScreen::LinkScreen(const Inquiry& inquiry, const Standards& standards)
    : inquiry_(inquiry), map_(inquiry.map()), standards_(standards) {
  if (!inquiry.inside()) return;
  std::vector<double> counts;
  for (const auto& [rank, count] : count_by_rank(slower_than_a_detour())) counts.push_back(count);
  if (!counts.empty()) usual_ = percentile(counts, 25);
}

std::vector<SlowLink> LinkScreen::slow_links() const {
  std::vector<SlowLink> slow = slower_than_a_detour();
  const std::map<int, double> counts = count_by_rank(slow);
  std::erase_if(slow, [&](const SlowLink& each) {
    return std::min(counts.at(each.measured.route.from), counts.at(each.measured.route.to)) <= usual_;
  });
  inquiry_.inside() ? compare_hosts(slow) : compare_ways_across_rails(slow);
  for (const MeasuredRoute& each : inquiry_.open_routes()) {
    if (const Standard least = standards_.of_route(each.route); each.speed < least.bar())
      slow.push_back({each, least});
  }
  std::ranges::stable_sort(slow, {},
                           [](const SlowLink& each) { return each.measured.speed / each.standard.bar(); });
  return slow;
}

void LinkScreen::hold_to(double expected, const MeasuredRoute& link, std::vector<SlowLink>& slow) const {
  const Standard& overall = standards_.overall();
  expected = std::min(expected, overall.speed);
  if (link.speed < overall.share * expected)
    slow.push_back({link, {overall.control, expected, overall.share, expected / overall.speed}});
}

// In a tree of switches no route is slower than the slowest hop of a detour through other ranks. Routes along
// rails and across them take different switches, and are kept apart.
std::vector<SlowLink> LinkScreen::slower_than_a_detour() const {
  const auto is_on_a_rail = [&](const Direction& route) {
    return !inquiry_.inside() && map_.along_a_rail(route);
  };
  std::array detours{DisjointSets(map_.ranks()), DisjointSets(map_.ranks())};
  std::vector<MeasuredRoute> links = inquiry_.open_links();
  std::ranges::sort(links, std::greater(), &MeasuredRoute::speed);
  for (const auto& [route, speed] : links)
    detours.at(is_on_a_rail(route) ? 1 : 0).join(route.from, route.to, speed);

  std::vector<SlowLink> slow;
  for (const MeasuredRoute& link : links) {
    const auto [from, to] = link.route;
    // A rail of two has no detour, and no distance either.
    const bool is_whole_rail =
        is_on_a_rail(link.route) && map_.ranks_by_rail()[map_.rail_of(from)].size() == 2;
    hold_to(is_whole_rail ? INFINITY : detours.at(is_on_a_rail(link.route) ? 1 : 0).bottleneck(from, to),
            link, slow);
  }
  return slow;
}

// Of the ranks that no finding explains.
std::map<int, double> LinkScreen::count_by_rank(const std::vector<SlowLink>& slow) const {
  std::map<int, double> counts;
  for (int rank = 0; rank < map_.ranks(); ++rank) {
    if (!inquiry_.is_explained(rank)) counts.emplace_hint(counts.end(), rank, 0);
  }
  for (const SlowLink& each : slow) {
    for (const int rank : {each.measured.route.from, each.measured.route.to}) ++counts[rank];
  }
  return counts;
}

// A link inside a host is held to that between the same two GPUs of the others.
void LinkScreen::compare_hosts(std::vector<SlowLink>& slow) const {
  std::map<Direction, std::vector<MeasuredRoute>> by_gpus;
  for (const MeasuredRoute& each : inquiry_.open_routes()) {
    const auto [from, to] = each.route;
    if (map_.host_of(from) == map_.host_of(to))
      by_gpus[{map_.rail_of(from), map_.rail_of(to)}].push_back(each);
  }
  for (const auto& [gpus, routes] : by_gpus) {
    const double healthy = healthy_route(routes).speed;
    for (const MeasuredRoute& each : routes) hold_to(healthy, each, slow);
  }
}

// A rank whose links across rails are all slow has no detour. Its best is held to the others' typical one,
// where it has met its near partners too.
void LinkScreen::compare_ways_across_rails(std::vector<SlowLink>& slow) const {
  if (map_.is_sampled()) return;
  std::map<int, std::vector<MeasuredRoute>> by_rank;
  for (const MeasuredRoute& link : inquiry_.open_links()) {
    if (map_.along_a_rail(link.route)) continue;
    for (const int rank : {link.route.from, link.route.to}) by_rank[rank].push_back(link);
  }
  if (by_rank.empty()) return;
  std::vector<MeasuredRoute> typical;
  for (auto& [rank, links] : by_rank) {
    std::ranges::sort(links, std::greater(), &MeasuredRoute::speed);
    typical.push_back(links[links.size() / 2]);
  }
  const double healthy = healthy_route(typical).speed;
  for (const auto& [rank, links] : by_rank) {
    if (links.front().speed >= standards_.overall().share * healthy) continue;
    for (const MeasuredRoute& link : links) hold_to(healthy, link, slow);
  }
}

}  // namespace shardbench
