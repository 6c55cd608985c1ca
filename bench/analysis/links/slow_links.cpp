#include "bench/analysis/links/slow_links.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "bench/analysis/links/diagnosis.h"
#include "bench/analysis/links/disjoint_sets.h"
#include "bench/results/statistics.h"
#include "runtime/rank_names.h"

namespace shardbench {
namespace {

// More links between hosts than this are one finding.
constexpr size_t kMostLinksNamed = 8;
// A sample has left out most links anyway.
constexpr int kPassesOfASample = 2;

size_t doubts_at_once(const RouteMap& map) { return std::max<size_t>(16, QuietTurn::width(map) / 4); }

struct SlowLink {
  MeasuredRoute measured;
  Standard standard;
};

// In a tree of switches no route is slower than the slowest hop of a detour through other ranks. Routes along
// rails and across them take different switches, and are kept apart.
std::vector<SlowLink> slower_than_a_detour(const Inquiry& inquiry, const Standard& overall) {
  const RouteMap& map = inquiry.map();
  std::array detours{DisjointSets(map.ranks()), DisjointSets(map.ranks())};
  const auto detours_of = [&](const Direction& route) -> DisjointSets& {
    return detours.at(!inquiry.inside() && map.along_a_rail(route) ? 1 : 0);
  };
  std::vector<MeasuredRoute> links = inquiry.open_links();
  std::ranges::sort(links, std::greater(), &MeasuredRoute::speed);
  for (const auto& [route, speed] : links) detours_of(route).join(route.from, route.to, speed);

  std::vector<SlowLink> slow;
  for (const auto& [route, speed] : links) {
    const double expected = std::min(overall.speed, detours_of(route).bottleneck(route.from, route.to));
    if (speed >= overall.share * expected) continue;
    slow.push_back({{route, speed}, {overall.control, expected, overall.share, expected / overall.speed}});
  }
  return slow;
}

// Of the ranks that no finding explains.
std::map<int, double> count_by_rank(const Inquiry& inquiry, const std::vector<SlowLink>& slow) {
  std::map<int, double> counts;
  for (int rank = 0; rank < inquiry.map().ranks(); ++rank) {
    if (!inquiry.is_explained(rank)) counts[rank] = 0;
  }
  for (const SlowLink& each : slow) {
    for (const int rank : {each.measured.route.from, each.measured.route.to}) ++counts[rank];
  }
  return counts;
}

// A mesh is no tree. As many links of a rank are slow by its design.
double usual_slow_links(const Inquiry& inquiry, const Standard& overall) {
  std::vector<double> counts;
  for (const auto& [rank, count] : count_by_rank(inquiry, slower_than_a_detour(inquiry, overall)))
    counts.push_back(count);
  return counts.empty() ? 0 : percentile(counts, 25);
}

// The slowest first.
std::vector<SlowLink> find_slow_links(const Inquiry& inquiry, const Standards& standards, double usual) {
  std::vector<SlowLink> slow = slower_than_a_detour(inquiry, standards.overall());
  const std::map<int, double> counts = count_by_rank(inquiry, slow);
  std::erase_if(slow, [&](const SlowLink& each) {
    const auto [fewer, more] =
        std::minmax(counts.at(each.measured.route.from), counts.at(each.measured.route.to));
    return fewer <= usual && more <= 2 * usual;
  });
  for (const MeasuredRoute& each : inquiry.open_routes()) {
    if (const Standard promised = standards.promised(each.route); each.speed < promised.bar())
      slow.push_back({each, promised});
  }
  std::ranges::stable_sort(slow, {},
                           [](const SlowLink& each) { return each.measured.speed / each.standard.bar(); });
  return slow;
}

// A rank with several slow links and some fast ones is at fault only inside a node. On the network, a switch
// may route all its far traffic over one bad cable.
void name_links(Inquiry& inquiry, const std::vector<std::pair<Culprit, Proof>>& confirmed) {
  const std::vector<std::string>& hosts = inquiry.map().hosts();
  const auto is_a_hosts = [&](const Culprit& culprit) {
    return inquiry.inside() && hosts_of_ranks(culprit.ranks, hosts).size() == 1;
  };
  const auto others =
      std::ranges::count_if(confirmed, [&](const auto& each) { return !is_a_hosts(each.first); });
  std::set<int> ends;
  std::string example;
  for (const auto& [culprit, proof] : confirmed) {
    const std::string name = describe_culprit(culprit.what, culprit.ranks, hosts);
    if (!is_a_hosts(culprit) && others > static_cast<std::ptrdiff_t>(kMostLinksNamed)) {
      ends.insert(culprit.ranks.begin(), culprit.ranks.end());
      if (example.empty()) example = proof.text;
    } else if (is_a_hosts(culprit) || culprit.what == "link") {
      inquiry.name(culprit.what, culprit.ranks,
                   fmt::format("{} is slow {}: {}", name, inquiry.where(), proof.text));
    } else {
      inquiry.name("uplink", culprit.ranks,
                   fmt::format("some links of {} are slow, and others not: {}", name, proof.text));
    }
  }
  if (ends.empty()) return;
  const std::vector<int> ranks(ends.begin(), ends.end());
  inquiry.name("uplink", ranks,
               fmt::format("many links are slow, as behind a bad cable between switches; they end at {}: {}",
                           describe_ranks(ranks, hosts), example));
}

// Measures the slowest again, up to `most` of them. Returns the first that stays slow.
std::optional<Proof> confirm_slowest(Inquiry& inquiry, std::vector<MeasuredRoute>& routes,
                                     const Standard& standard, size_t most) {
  std::erase_if(routes, [&](const MeasuredRoute& each) { return each.speed >= standard.bar(); });
  std::ranges::stable_sort(routes, {}, &MeasuredRoute::speed);
  const size_t width = QuietTurn::width(inquiry.map());
  for (size_t first = 0; first < std::min(most, routes.size()); first += width) {
    std::vector<Doubt> doubts;
    for (size_t i = first; i < std::min({first + width, most, routes.size()}); ++i)
      doubts.push_back({{routes[i].route}, standard});
    for (const std::optional<Proof>& proof : inquiry.confirm(doubts)) {
      if (proof) return proof;
    }
  }
  return std::nullopt;
}

}  // namespace

void name_slow_links(Inquiry& inquiry, const Standards& standards) {
  const RouteMap& map = inquiry.map();
  const double usual = usual_slow_links(inquiry, standards.overall());
  std::vector<std::pair<Culprit, Proof>> confirmed;
  for (int pass = 0; pass < kPassesOfASample || !map.is_sampled(); ++pass) {
    const std::vector<SlowLink> slow = find_slow_links(inquiry, standards, usual);
    if (slow.empty()) break;
    if (pass == kMostPasses) {
      const auto is_far_below = [&](const SlowLink& each) {
        return each.measured.speed < inquiry.rules().share * each.standard.speed;
      };
      if (confirmed.empty() && std::ranges::any_of(slow, is_far_below)) inquiry.unsettle();
      break;
    }
    Routes routes;
    std::map<Direction, Standard> standard_of;
    for (const auto& [measured, standard] : slow)
      standard_of.try_emplace(routes.emplace_back(measured.route), standard);
    std::vector<Culprit> culprits = blame_routes(routes, map);
    culprits.resize(std::min(culprits.size(), doubts_at_once(map)));
    std::vector<Doubt> doubts;
    doubts.reserve(culprits.size());
    for (const Culprit& culprit : culprits)
      doubts.push_back({{culprit.route}, standard_of.at(culprit.route)});
    for (size_t i = 0; const std::optional<Proof>& proof : inquiry.confirm(doubts)) {
      const Culprit& culprit = culprits[i++];
      if (!proof) continue;
      confirmed.emplace_back(culprit, *proof);
      inquiry.explain(culprit.ranks);
    }
  }
  name_links(inquiry, confirmed);
}

void judge_slowest_links(Inquiry& inquiry, const Standards& standards) {
  const RouteMap& map = inquiry.map();
  const double floor = inquiry.rules().floor;
  std::vector<MeasuredRoute> routes = inquiry.open_routes();
  if (const auto slow = confirm_slowest(inquiry, routes, {.speed = floor}, doubts_at_once(map))) {
    inquiry.findings().general.push_back(fmt::format(
        "the link {} is {} when measured alone, below the threshold of {}",
        describe_route(slow->route, map.hosts()), inquiry.shown(slow->speed), inquiry.shown(floor)));
    return;
  }
  if (routes.size() > doubts_at_once(map) && !map.is_sampled()) inquiry.unsettle();
  for (const bool along : {true, false}) {
    routes = inquiry.open_routes();
    std::erase_if(routes, [&](const MeasuredRoute& each) { return map.along_a_rail(each.route) != along; });
    const auto slow = confirm_slowest(inquiry, routes, standards.overall(), kMostLinksNamed);
    if (!slow) continue;
    inquiry.findings().notes.push_back(
        fmt::format("some links {} are slower than others, which may be by design: {}",
                    inquiry.inside() ? "inside nodes"
                    : along          ? "along rails"
                                     : "across rails",
                    slow->text));
  }
}

}  // namespace shardbench
