#include "bench/analysis/links/congestion.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/analysis/links/standards.h"

namespace shardbench {
namespace {

constexpr size_t kProbes = 8;
// Into how many parts a turn is cut at first, and at last.
constexpr size_t kFewParts = 4;
constexpr size_t kManyParts = 16;
// Three partners keep all ranks of a sample connected.
constexpr int kRepeatedTurnsOfASample = 6;

// Routes across rails are kept apart, since they can be slow by design, and are many.
class Relief {
 public:
  Relief(Inquiry& inquiry, bool along, double healthy) : inquiry_(inquiry), along_(along) {
    const RouteRules& rules = inquiry.rules();
    const bool is_tight = along && rules.follows_spread && (rules.is_flat || inquiry.map().is_sampled());
    share_ = is_tight ? 1 - kLeastTolerance : std::sqrt(rules.share);
    bar_ = std::max(share_ * healthy, rules.floor);
  }

  void of_all_pairs() {
    size_t faster = probe().size();
    for (const size_t parts : {kFewParts, most_parts()}) {
      if (faster == 0) return;
      repeat(parts, inquiry_.map().turns());
      faster = probe().size();
    }
    if (faster <= kProbes / 2) return;
    const std::vector<MeasuredRoute> slow = slow_routes();
    if (std::ssize(slow) > inquiry_.map().ranks()) return inquiry_.unsettle();
    Routes rest(slow.size());
    std::ranges::transform(slow, rest.begin(), &MeasuredRoute::route);
    inquiry_.measure_quietly(rest);
  }

  // A few congested routes are left to the steps that measure suspects again.
  void of_a_sample(int turns) {
    if (!is_widespread()) return;
    const std::vector<double> gains = probe();
    if (gains.size() <= kProbes / 2) return;
    // Twice what would do if the traffic were spread evenly.
    const double gain = std::ranges::max(gains);
    std::set<Direction> repeated =
        repeat(std::min(static_cast<size_t>(std::ceil(2 * gain)), most_parts()), turns);
    if (turns > 0) reach_the_rest(repeated);
    // What is slower than congestion explains stays in doubt.
    for (const auto& [route, speed] : slow_routes()) {
      const auto is_kept = [&](const Direction& each) {
        const double* known = inquiry_.speeds().find(each);
        return known != nullptr && 2 * gain * *known < bar_;
      };
      if (!repeated.contains(route) && !is_kept(route) && !is_kept(route.reversed())) inquiry_.forget(route);
    }
    const auto remains = [&] { return is_widespread() && probe().size() > kProbes / 2; };
    if (!remains()) return;
    repeat(most_parts(), turns);
    if (remains()) inquiry_.unsettle();
  }

 private:
  // All ranks of a host may share one NIC.
  size_t most_parts() const { return std::max(kManyParts, inquiry_.map().ranks_by_rail().size()); }
  bool is_its_kind(const Direction& route) const { return inquiry_.map().along_a_rail(route) == along_; }

  std::vector<MeasuredRoute> slow_routes() const {
    std::vector<MeasuredRoute> slow = inquiry_.open_routes();
    std::erase_if(slow,
                  [&](const MeasuredRoute& each) { return each.speed >= bar_ || !is_its_kind(each.route); });
    return slow;
  }

  bool is_widespread() const {
    const auto all = std::ranges::count_if(
        inquiry_.open_routes(), [&](const MeasuredRoute& each) { return is_its_kind(each.route); });
    return 4 * std::ssize(slow_routes()) > all;
  }

  // Measures a few slow routes alone. For each that is then faster, by what factor.
  std::vector<double> probe() {
    std::vector<MeasuredRoute> slow = slow_routes();
    std::ranges::stable_sort(slow, {}, &MeasuredRoute::speed);
    Routes routes(std::min(kProbes, slow.size()));
    const auto chosen = [&](size_t i) { return slow[i * slow.size() / routes.size()]; };
    for (size_t i = 0; i < routes.size(); ++i) routes[i] = chosen(i).route;
    const double floor = inquiry_.rules().floor;
    std::vector<double> gains;
    for (size_t i = 0; const double alone : inquiry_.measure_quietly(routes)) {
      const double before = chosen(i++).speed;
      if (before < share_ * alone || (before < floor && alone >= floor)) gains.push_back(alone / before);
    }
    return gains;
  }

  // A rank that has rested in the repeated turns would be left without a route.
  void reach_the_rest(std::set<Direction>& repeated) {
    constexpr int kFewestPartners = 2;
    std::vector<int> partners(inquiry_.map().ranks());
    std::vector<MeasuredRoute> stale;
    for (const MeasuredRoute& link : inquiry_.open_links()) {
      if (!is_its_kind(link.route)) continue;
      if (link.speed < bar_ && !repeated.contains(link.route)) {
        stale.push_back(link);
      } else {
        for (const int rank : {link.route.from, link.route.to}) ++partners[rank];
      }
    }
    Routes routes;
    for (const auto& [route, speed] : stale) {
      if (std::min(partners[route.from], partners[route.to]) >= kFewestPartners) continue;
      for (const int rank : {route.from, route.to}) ++partners[rank];
      routes.insert(routes.end(), {route, route.reversed()});
    }
    inquiry_.measure_quietly(routes);
    repeated.insert(routes.begin(), routes.end());
  }

  // The slow routes of the first turns that have any. Returns them.
  std::set<Direction> repeat(size_t parts, int turns) {
    std::set<Direction> repeated;
    for (int turn = 0; turn < inquiry_.map().turns() && turns > 0; ++turn) {
      std::vector<Routes> dealt(parts);
      // Each part gets a share of every rail, and of every host.
      std::vector<size_t> counts(inquiry_.map().ranks_by_rail().size());
      const size_t stride = std::max<size_t>(1, parts / counts.size());
      for (const Direction& route : inquiry_.map().routes_in(turn)) {
        const double* speed = inquiry_.speeds().find(route);
        if (speed == nullptr || *speed >= bar_ || !is_its_kind(route)) continue;
        const size_t rail = inquiry_.map().rail_of(route.from);
        dealt[(counts[rail]++ + rail * stride) % parts].push_back(route);
        repeated.insert(route);
      }
      std::erase(dealt, Routes());
      for (const Routes& part : dealt) inquiry_.measure(part);
      if (!dealt.empty()) --turns;
    }
    return repeated;
  }

  Inquiry& inquiry_;
  bool along_;
  double share_ = 0;  // of its speed alone, below which a route was congested
  double bar_ = 0;
};

}  // namespace

void relieve_congestion(Inquiry& inquiry) {
  const RouteTable<double> loaded = inquiry.speeds();
  const Standard standard = Standards(inquiry).overall();
  // The rounds may have slowed every route.
  const double healthy = std::max(standard.speed, inquiry.measure({standard.control.value()}).front());
  if (inquiry.map().is_sampled()) {
    Relief(inquiry, !inquiry.inside(), healthy).of_a_sample(kRepeatedTurnsOfASample);
    // The routes along rails show every NIC, so those across them are not worth the time.
    if (!inquiry.inside()) Relief(inquiry, false, healthy).of_a_sample(0);
  } else {
    for (const bool along : {true, false}) Relief(inquiry, along, healthy).of_all_pairs();
  }
  int crowded = 0;
  inquiry.speeds().for_each([&](const Direction& route, double speed) {
    crowded += *loaded.find(route) < inquiry.rules().share * speed ? 1 : 0;
  });
  // Fewer are a passing disturbance.
  if (crowded < inquiry.map().ranks()) return;
  inquiry.findings().notes.push_back(
      fmt::format("{} links {} had a worse {} in the full rounds than with less traffic: they share a path",
                  crowded, inquiry.inside() ? "inside nodes" : "between nodes", inquiry.figure()));
}

}  // namespace shardbench
