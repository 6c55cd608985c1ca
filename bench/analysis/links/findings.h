// What `links` has to say, as its parts collect it.
#pragma once

#include <string>
#include <vector>

#include "bench/results/findings.h"
#include "bench/results/links_result.h"

namespace shardbench {

// Distance explains a lower rate, but not one below this share of a healthy one.
constexpr double kBrokenShare = 0.25;

struct Findings {
  std::vector<LinkFinding> named;    // whose hosts are filled in at the end
  std::vector<std::string> general;  // reasons not to pass that name nobody
  // Of rates far below the hardware's. Its ranks are those affected, and none for the network.
  std::vector<LinkFinding> below_reference;
  std::vector<std::string> warnings, notes;
  int cleared = 0;
};

// Each once, by name. `hosts` is by rank.
std::vector<std::string> hosts_of_ranks(const std::vector<int>& ranks, const std::vector<std::string>& hosts);
// What a slow part means for the hosts.
Finding finding_of(const LinkFinding& slow, const std::vector<std::string>& hosts);

}  // namespace shardbench
