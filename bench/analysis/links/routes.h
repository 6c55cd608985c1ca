// The routes between ranks, and the order in which they are measured.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardbench {

// A larger job meets a sample of its pairs, in a number of rounds that does not grow with it.
constexpr int kMostRanksForAllPairs = 256;

struct Direction {
  int from = 0;
  int to = 0;

  Direction reversed() const { return {to, from}; }
  auto operator<=>(const Direction&) const = default;  // NOLINT(*-use-nullptr)
};
using Routes = std::vector<Direction>;

// Rounds of disjoint pairs in which every two members meet once: n - 1 rounds, or n if n is odd.
int count_rounds(int members);
// Whom `member` meets in a round, or itself if it rests.
int partner_in(int round, int member, int members);

struct Coverage {
  bool rail_only = false;  // there is no route between different GPUs of two nodes
  bool all_pairs = false;  // however many ranks there are
  uint64_t seed = 0;       // of the sample
};

class RouteMap {
 public:
  // `hosts` and `nodes` are by rank.
  RouteMap(std::vector<std::string> hosts, const std::vector<std::string>& nodes, const Coverage& coverage);

  const std::vector<std::string>& hosts() const { return hosts_; }
  int ranks() const { return static_cast<int>(hosts_.size()); }
  const std::vector<std::vector<int>>& ranks_by_host() const { return ranks_by_host_; }
  // An index into ranks_by_host().
  int host_of(int rank) const { return host_of_[rank]; }
  const std::vector<int>& ranks_beside(int rank) const { return ranks_by_host_[host_of_[rank]]; }
  // A rail joins the kth ranks of all hosts.
  int rail_of(int rank) const { return rail_of_[rank]; }
  const std::vector<std::vector<int>>& ranks_by_rail() const { return ranks_by_rail_; }

  // A host, or the hosts that NVLink joins.
  int node_of(int rank) const { return node_of_[rank]; }

  bool inside_a_node(const Direction& route) const { return node_of_[route.from] == node_of_[route.to]; }
  bool along_a_rail(const Direction& route) const { return rail_of_[route.from] == rail_of_[route.to]; }
  bool has(const Direction& route) const;

  bool is_sampled() const { return is_sampled_; }
  // A turn's routes are measured at once, and a host has routes with only one host in it. A round is two
  // turns, one for each direction, and may be empty.
  int turns() const { return 2 * static_cast<int>(rounds_.size()); }
  Routes routes_in(int turn) const;

 private:
  struct Round {
    std::vector<int> partners;  // by host. None, if each host's ranks meet each other.
    int step = 0;               // how many rails further the partner is, or the round within a host
  };

  void plan_all_pairs();
  void plan_sample(const Coverage& coverage);

  std::vector<std::string> hosts_;
  bool rail_only_;
  bool is_sampled_;
  std::vector<std::vector<int>> ranks_by_host_, ranks_by_rail_;
  std::vector<int> host_of_, rail_of_, node_of_;  // by rank
  std::vector<Round> rounds_;
};

}  // namespace shardbench
