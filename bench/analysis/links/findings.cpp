#include "bench/analysis/links/findings.h"

#include <set>

namespace shardbench {

std::vector<std::string> hosts_of_ranks(const std::vector<int>& ranks,
                                        const std::vector<std::string>& hosts) {
  std::set<std::string> names;
  for (const int rank : ranks) names.insert(hosts[rank]);
  return {names.begin(), names.end()};
}

Finding finding_of(const LinkFinding& slow, const std::vector<std::string>& hosts) {
  const std::vector<std::string> names = hosts_of_ranks(slow.ranks, hosts);
  if (slow.what == "uplink") return make_finding("slow-uplink", names, false, slow.text, slow.ranks);
  const bool is_one = names.size() == 1;
  return make_finding(is_one ? "slow-host" : "slow-pair", names, is_one, slow.text, slow.ranks);
}

}  // namespace shardbench
