#include "bench/analysis/exact/clues.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "bench/analysis/links/diagnosis.h"

namespace shardbench {
namespace {

using HostSet = std::set<std::string>;

// By Clue::Kind.
constexpr std::array kCodes{"wrong-arithmetic", "corrupt-memory", "corrupt-transfer", "not-reproducible",
                            "wrong-numbers"};

std::string code_of(Clue::Kind kind) { return kCodes.at(static_cast<size_t>(kind)); }

// Counted in hosts, since a healthy rank can be the partner of several ranks of one sick host.
HostSet common_hosts(const std::vector<HostSet>& transfers) {
  HostSet all;
  for (const HostSet& ends : transfers) all.insert(ends.begin(), ends.end());
  const std::vector<std::string> names(all.begin(), all.end());
  const auto index_of = [&](const std::string& name) {
    return static_cast<int>(std::ranges::lower_bound(names, name) - names.begin());
  };
  std::vector<Direction> routes;
  routes.reserve(transfers.size());
  for (const HostSet& ends : transfers) routes.push_back({index_of(*ends.begin()), index_of(*ends.rbegin())});
  HostSet common;
  for (const int end : common_ends(routes)) common.insert(names[end]);
  return common;
}

}  // namespace

std::vector<Finding> blame(const Clues& clues, const std::vector<std::string>& hosts) {
  std::vector<HostSet> involved;  // by clue
  for (const Clue& clue : clues) {
    HostSet& names = involved.emplace_back();
    for (const int rank : clue.ranks) names.insert(hosts[rank]);
  }
  std::vector<Finding> findings;
  HostSet named;
  const auto name = [&](const std::string& host, const Clue& clue, const char* remark) {
    named.insert(host);
    std::vector<int> ranks = clue.ranks;
    std::erase_if(ranks, [&](int rank) { return hosts[rank] != host; });
    merge_finding(findings, make_finding(code_of(clue.kind), {host}, true, clue.what + remark, ranks));
  };
  const auto is_open = [&](size_t i) {
    return std::ranges::none_of(involved[i], [&](const std::string& host) { return named.contains(host); });
  };

  for (size_t i = 0; i < clues.size(); ++i) {
    const bool is_specific = clues[i].kind < Clue::Kind::Replay;
    if (involved[i].size() == 1 && is_specific) name(*involved[i].begin(), clues[i], "");
  }
  std::vector<HostSet> transfers;
  std::map<std::string, size_t> first_of_host;
  for (size_t i = 0; i < clues.size(); ++i) {
    if (clues[i].kind != Clue::Kind::Transfer || involved[i].size() != 2 || !is_open(i)) continue;
    transfers.push_back(involved[i]);
    for (const std::string& host : involved[i]) first_of_host.try_emplace(host, i);
  }
  for (const std::string& host : common_hosts(transfers))
    name(host, clues[first_of_host.at(host)], ", and this host is the common end of several such transfers");

  for (size_t i = 0; i < clues.size(); ++i) {
    if (!is_open(i)) continue;
    if (involved[i].size() == 1 && clues[i].kind == Clue::Kind::Replay) {
      name(*involved[i].begin(), clues[i], "");
    } else {
      merge_finding(findings, make_finding(code_of(clues[i].kind), {involved[i].begin(), involved[i].end()},
                                           false, clues[i].what + "; the evidence singles out no host"));
    }
  }
  return findings;
}

}  // namespace shardbench
