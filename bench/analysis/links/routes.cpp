#include "bench/analysis/links/routes.h"

#include <algorithm>
#include <numeric>

#include "bench/cluster/nvlink_domains.h"
#include "kernels/random.h"

namespace shardbench {
namespace {

// The rounds of a sample.
constexpr int kMostRoundsInAHost = 15;
constexpr int kMostRoundsInANode = 4;
constexpr int kRoundsAlongRails = 12;
constexpr int kMostRoundsAcrossRails = 7;

// Each host is its own partner, and so rests.
std::vector<int> resting(size_t hosts) {
  std::vector<int> partners(hosts);
  std::iota(partners.begin(), partners.end(), 0);
  return partners;
}

void pair_up(std::vector<int>& partners, int a, int b) {
  partners[a] = b;
  partners[b] = a;
}

std::vector<int> random_partners(size_t hosts, uint64_t key) {
  std::vector<int> order = resting(hosts);
  std::ranges::sort(order, {}, [&](int host) { return random_bits(key, host); });
  std::vector<int> partners = resting(hosts);
  for (size_t i = 0; i + 1 < hosts; i += 2) pair_up(partners, order[i], order[i + 1]);
  return partners;
}

}  // namespace

int count_rounds(int members) { return members == 1 ? 0 : members - 1 + members % 2; }

// Two members meet in the round that is their sum. The one that this pairs with itself meets the last.
int partner_in(int round, int member, int members) {
  const int circle = count_rounds(members);
  if (member == circle) return (round + round % 2 * circle) / 2;
  const int partner = (round - member + circle) % circle;
  return partner == member && members > circle ? circle : partner;
}

RouteMap::RouteMap(std::vector<std::string> hosts, const std::vector<std::string>& nodes,
                   const Coverage& coverage)
    : hosts_(std::move(hosts)),
      rail_only_(coverage.rail_only),
      is_sampled_(!coverage.all_pairs && ranks() > kMostRanksForAllPairs),
      ranks_by_host_(ranks_by_name(hosts_)),
      host_of_(hosts_.size()),
      rail_of_(hosts_.size()),
      node_of_(hosts_.size()) {
  for (int host = 0; host < std::ssize(ranks_by_host_); ++host) {
    ranks_by_rail_.resize(std::max(ranks_by_rail_.size(), ranks_by_host_[host].size()));
    for (int rail = 0; const int rank : ranks_by_host_[host]) {
      host_of_[rank] = host;
      rail_of_[rank] = rail;
      ranks_by_rail_[rail++].push_back(rank);
    }
  }
  for (int node = 0; const std::vector<int>& members : ranks_by_name(nodes)) {
    for (const int rank : members) node_of_[rank] = node;
    ++node;
  }
  const int in_a_host = count_rounds(static_cast<int>(ranks_by_rail_.size()));
  for (int round = 0; round < (is_sampled_ ? std::min(in_a_host, kMostRoundsInAHost) : in_a_host); ++round)
    rounds_.push_back({{}, round});
  is_sampled_ ? plan_sample(coverage) : plan_all_pairs();
}

// A host stays with one other until all their ranks have met, since connecting is slow.
void RouteMap::plan_all_pairs() {
  const auto hosts = static_cast<int>(ranks_by_host_.size());
  for (int round = 0; round < count_rounds(hosts); ++round) {
    std::vector<int> partners(hosts);
    for (int host = 0; host < hosts; ++host) partners[host] = partner_in(round, host, hosts);
    for (int step = 0; step < std::ssize(ranks_by_rail_); ++step) rounds_.push_back({partners, step});
  }
}

// Random partners take every NIC's traffic through the switches above it. Neighbours in the job's order
// mostly share a leaf switch, and so tell a slow NIC from a slow uplink.
void RouteMap::plan_sample(const Coverage& coverage) {
  const size_t hosts = ranks_by_host_.size();
  std::vector<std::vector<int>> nodes(std::ranges::max(node_of_) + 1);  // their hosts
  for (int host = 0; host < std::ssize(ranks_by_host_); ++host)
    nodes[node_of_[ranks_by_host_[host].front()]].push_back(host);

  for (int round = 0; round < kMostRoundsInANode; ++round) {
    std::vector<int> partners = resting(hosts);
    for (const std::vector<int>& node : nodes) {
      const auto size = static_cast<int>(node.size());
      for (int i = 0; i < size && round < count_rounds(size); ++i)
        partners[node[i]] = node[partner_in(round, i, size)];
    }
    rounds_.push_back({partners});
  }
  const auto add_random = [&](int step) {
    rounds_.push_back({random_partners(hosts, random_bits(coverage.seed, rounds_.size())), step});
  };
  for (int round = 0; round < kRoundsAlongRails; ++round) add_random(0);
  for (const size_t first : {0, 1}) {
    std::vector<int> partners = resting(hosts);
    for (size_t node = first; node + 1 < nodes.size(); node += 2) {
      for (size_t i = 0; i < std::min(nodes[node].size(), nodes[node + 1].size()); ++i)
        pair_up(partners, nodes[node][i], nodes[node + 1][i]);
    }
    rounds_.push_back({partners});
  }
  for (int step = 1; step < std::ssize(ranks_by_rail_) && step <= kMostRoundsAcrossRails; ++step)
    add_random(step);
}

bool RouteMap::has(const Direction& route) const {
  return route.from != route.to && (!rail_only_ || along_a_rail(route) || inside_a_node(route));
}

Routes RouteMap::routes_in(int turn) const {
  const auto& [partners, step] = rounds_[turn / 2];
  const auto rails = static_cast<int>(ranks_by_rail_.size());
  Routes routes;
  for (int rank = 0; rank < ranks(); ++rank) {
    const int host = partners.empty() ? host_of_[rank] : partners[host_of_[rank]];
    const int rail =
        partners.empty() ? partner_in(step, rail_of_[rank], rails) : (rail_of_[rank] + step) % rails;
    const bool leads = partners.empty() ? rail_of_[rank] < rail : host_of_[rank] < host;
    if (!leads || rail >= std::ssize(ranks_by_host_[host])) continue;
    const Direction route{rank, ranks_by_host_[host][rail]};
    if (has(route)) routes.push_back(turn % 2 == 0 ? route : route.reversed());
  }
  return routes;
}

}  // namespace shardbench
