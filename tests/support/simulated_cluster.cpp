#include "tests/support/simulated_cluster.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>
#include <set>

#include "kernels/random.h"
#include "runtime/error.h"

namespace shardbench::test {
namespace {

using Part = PlantedFault::Part;

constexpr int kHostsOfARack = 18;
constexpr double kLineRate = 50;
constexpr double kNicGbs = 48;
constexpr double kNvlinkRate = 450;
constexpr double kNvlinkGbs = 370;
constexpr double kNoise = 0.02;

class Draws {
 public:
  explicit Draws(uint64_t seed) : key_(random_bits(seed, 0)) {}

  double unit() { return random_unit(key_, count_++); }
  int below(int limit) { return static_cast<int>(random_bits(key_, count_++) % limit); }
  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(static_cast<int>(choices.size()))];
  }
  double normal() {
    const double radius = std::sqrt(-2 * std::log(1 - unit()));
    return radius * std::cos(2 * std::numbers::pi * unit());
  }

 private:
  uint64_t key_;
  uint64_t count_ = 0;
};

// Where each rank is plugged in.
struct Floor {
  std::vector<std::string> hosts, nodes;  // by rank
  std::vector<int> leaf;                  // by rank
  std::vector<int> ports;                 // by leaf

  explicit Floor(const ClusterShape& shape) {
    std::vector<int> places(shape.hosts);
    std::iota(places.begin(), places.end(), 0);
    if (shape.is_shuffled)
      std::ranges::sort(places, {}, [&](int place) { return random_bits(~shape.seed, place); });
    const int leaves = (shape.hosts + shape.per_leaf - 1) / shape.per_leaf;
    const int rails = shape.wiring == Wiring::Leaves ? 1 : shape.per_host;
    ports.resize(static_cast<size_t>(leaves) * rails);
    for (const int place : places) {
      const int group = shape.wiring == Wiring::Racks ? place / shape.per_leaf : place * leaves / shape.hosts;
      for (int gpu = 0; gpu < shape.per_host; ++gpu) {
        hosts.push_back(fmt::format("node{:04}", place));
        nodes.push_back(std::to_string(shape.wiring == Wiring::Racks ? place / kHostsOfARack : place));
        ++ports[leaf.emplace_back(group * rails + gpu % rails)];
      }
    }
  }
};

// Of the rate, out and in.
using Shares = std::array<double, 2>;

class Network {
 public:
  Network(const ClusterShape& shape, const Floor& floor, const RouteMap& map,
          const std::vector<PlantedFault>& faults)
      : shape_(shape),
        floor_(floor),
        map_(map),
        draws_(shape.seed + 2),
        nic_(floor.hosts.size(), {1, 1}),
        nvlink_(nic_),
        uplinks_(floor.ports.size(), {1, 1}),
        cable_(uplinks_),
        capacity_(uplinks_) {
    for (const PlantedFault& fault : faults) {
      const auto slow = [&](Shares& shares) {
        if (fault.slows_sending) shares[0] = std::min(shares[0], fault.share);
        if (fault.slows_receiving) shares[1] = std::min(shares[1], fault.share);
      };
      for (const int rank : map.ranks_beside(fault.rank)) {
        if (fault.part == Part::Host || (fault.part == Part::Nic && rank == fault.rank)) slow(nic_[rank]);
        if (fault.part == Part::Nvlink) slow(nvlink_[rank]);
      }
      if (fault.part == Part::Uplinks) slow(uplinks_[floor.leaf[fault.rank]]);
      if (fault.part == Part::Cable) slow(cable_[floor.leaf[fault.rank]]);
      if (fault.part == Part::Capacity) slow(capacity_[floor.leaf[fault.rank]]);
    }
  }

  std::vector<RouteSample> measure(const Routes& routes) {
    check_turn(routes);
    std::vector<Shares> flows(uplinks_.size());
    for (const Direction& route : routes) {
      if (!leaves_its_leaf(route)) continue;
      ++flows[floor_.leaf[route.from]][0];
      ++flows[floor_.leaf[route.to]][1];
    }
    std::vector<RouteSample> samples;
    samples.reserve(routes.size());
    for (const Direction& route : routes) {
      const double gbs = map_.inside_a_node(route)
                             ? kNvlinkGbs * std::min(nvlink_[route.from][0], nvlink_[route.to][1])
                             : kNicGbs * network_share(route, flows);
      samples.push_back({gbs * (1 + kNoise * draws_.normal()), 12e-6 * (1 + kNoise * draws_.normal())});
    }
    return samples;
  }

 private:
  bool leaves_its_leaf(const Direction& route) const {
    return !map_.inside_a_node(route) && floor_.leaf[route.from] != floor_.leaf[route.to];
  }

  double network_share(const Direction& route, const std::vector<Shares>& flows) const {
    double share = std::min(nic_[route.from][0], nic_[route.to][1]);
    for (size_t side = 0; side < 2 && leaves_its_leaf(route); ++side) {
      const int leaf = floor_.leaf[side == 0 ? route.from : route.to];
      const double cables = std::max(1.0, floor_.ports[leaf] / shape_.oversubscription);
      const bool takes_cable =
          random_bits(random_bits(route.from, route.to), side) % static_cast<uint64_t>(cables) == 0;
      share =
          std::min({share, shape_.far_share, uplinks_[leaf].at(side), takes_cable ? cable_[leaf].at(side) : 1,
                    capacity_[leaf].at(side) * cables / flows[leaf].at(side)});
    }
    return share;
  }

  // As the probe needs it.
  void check_turn(const Routes& routes) const {
    std::vector<bool> busy(map_.ranks());
    std::vector<int> partners(map_.ranks_by_host().size(), -1);
    ensure(!routes.empty(), "an empty turn would end the other ranks' loop");
    for (const Direction& route : routes) {
      for (const auto [own, other] : {route, route.reversed()}) {
        int& partner = partners[map_.host_of(own)];
        ensure(map_.has(route) && !busy[own] && (partner < 0 || partner == map_.host_of(other)),
               "a turn's routes cannot be measured at once");
        busy[own] = true;
        partner = map_.host_of(other);
      }
    }
  }

  const ClusterShape& shape_;
  const Floor& floor_;
  const RouteMap& map_;
  Draws draws_;
  std::vector<Shares> nic_, nvlink_;                // by rank
  std::vector<Shares> uplinks_, cable_, capacity_;  // by leaf
};

void score(const Floor& floor, const std::vector<PlantedFault>& faults, SimulatedVerdict& verdict) {
  std::set<int> ranks;
  std::set<int> leaves;  // of the ranks that are suspects
  std::set<std::string> bad;
  for (const Finding& finding : verdict.findings) {
    for (const int rank : finding.ranks) {
      ranks.insert(rank);
      if (!finding.conclusive) leaves.insert(floor.leaf[rank]);
    }
    if (finding.conclusive) bad.insert(finding.hosts.begin(), finding.hosts.end());
  }
  std::set<std::string> wrongly_bad = bad;
  for (const PlantedFault& fault : faults) {
    if (fault.part >= Part::Uplinks) {
      if (!leaves.contains(floor.leaf[fault.rank])) verdict.missed.push_back(fault);
      continue;
    }
    if (!ranks.contains(fault.rank)) verdict.missed.push_back(fault);
    ++verdict.host_faults;
    verdict.drained += bad.contains(floor.hosts[fault.rank]) ? 1 : 0;
    wrongly_bad.erase(floor.hosts[fault.rank]);
  }
  verdict.wrongly_bad = static_cast<int>(wrongly_bad.size());
}

}  // namespace

SimulatedVerdict simulate_links(const ClusterShape& shape, const std::vector<PlantedFault>& faults) {
  const Floor floor(shape);
  const RouteMap map(floor.hosts, floor.nodes, {.rail_only = shape.rail_only, .seed = shape.seed});
  Network network(shape, floor, map, faults);
  RouteSurvey survey(map, [&](const Routes& routes) { return network.measure(routes); });
  Findings findings;
  for (const bool inside : {false, true}) {
    const std::optional<double> rated =
        shape.is_rate_known ? std::optional(inside ? kNvlinkRate : kLineRate) : std::nullopt;
    survey.judge_bandwidth(inside, {0.7, 0, rated, rated.has_value(), true}, findings);
  }
  for (const bool inside : {false, true}) survey.judge_latency(inside, 20e-6, findings);

  SimulatedVerdict verdict{
      .result = {.inside_nodes = survey.summarise(true), .between_nodes = survey.summarise(false)},
      .general = findings.general};
  survey.write_to(verdict.result);
  for (const LinkFinding& slow : findings.named) {
    verdict.result.findings.emplace_back(slow).hosts = hosts_of_ranks(slow.ranks, floor.hosts);
    verdict.findings.push_back(finding_of(slow, floor.hosts));
  }
  score(floor, faults, verdict);
  return verdict;
}

ClusterShape random_shape(uint64_t seed, int most_hosts) {
  constexpr int kFewestHosts = 4;
  Draws draws(seed);
  ClusterShape shape{.wiring = draws.among({Wiring::Rails, Wiring::Leaves, Wiring::Racks}), .seed = seed};
  shape.hosts =
      static_cast<int>(std::lround(kFewestHosts * std::pow(most_hosts / double{kFewestHosts}, draws.unit())));
  shape.per_host = shape.wiring == Wiring::Rails ? draws.among({4, 8, 8}) : draws.among({1, 2, 4, 8});
  shape.per_leaf = draws.among({8, 16, 32});
  if (shape.wiring == Wiring::Racks) {
    shape.hosts = std::max(1, shape.hosts / kHostsOfARack) * kHostsOfARack;
    shape.per_host = 4;
    shape.per_leaf = kHostsOfARack * draws.among({1, 2, 4});
  }
  shape.oversubscription = draws.among({1.0, 1.0, 2.0, 4.0});
  shape.is_shuffled = draws.below(4) == 0;
  shape.rail_only = shape.wiring != Wiring::Leaves && draws.below(4) == 0;
  return shape;
}

std::vector<PlantedFault> random_faults(const ClusterShape& shape) {
  Draws draws(shape.seed + 1);
  const Floor floor(shape);
  const int ranks = shape.hosts * shape.per_host;
  const bool has_network = shape.wiring != Wiring::Racks || shape.hosts > kHostsOfARack;
  const int leaves = shape.hosts > shape.per_leaf ? static_cast<int>(floor.ports.size()) : 0;
  const std::array<int, 3> parts{shape.hosts, has_network ? ranks : 0, leaves};
  std::array<double, 3> weights{draws.unit(), draws.unit(), draws.unit()};
  const double per_weight = 0.05 * draws.unit() / std::reduce(weights.begin(), weights.end());
  const Part uplink = draws.among({Part::Uplinks, Part::Cable});
  const std::optional<double> common = draws.among<std::optional<double>>({0.85, 0.5, {}, {}});
  std::vector<PlantedFault> faults;
  const auto plant = [&](size_t kind) {
    const bool of_nvlink = !has_network || (shape.per_host > 1 && draws.below(4) == 0);
    const Part part = kind == 2 ? uplink : kind == 1 ? Part::Nic : of_nvlink ? Part::Nvlink : Part::Host;
    const int rank = draws.below(ranks);
    const double any = 0.1 + 0.75 * draws.unit();
    const double share = common ? *common : draws.among({0.85, 0.5, any});
    const int side = draws.below(4);
    faults.push_back({part, rank, share, side != 0, side != 1});
  };
  if (draws.below(10) == 0) return faults;
  for (size_t kind = 0; kind < parts.size(); ++kind) {
    for (int count = static_cast<int>(parts.at(kind) * weights.at(kind) * per_weight); count > 0; --count)
      plant(kind);
  }
  while (faults.empty()) {
    if (const auto kind = static_cast<size_t>(draws.below(3)); parts.at(kind) > 0) plant(kind);
  }
  return faults;
}

}  // namespace shardbench::test
