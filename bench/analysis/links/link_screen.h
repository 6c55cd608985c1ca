// Which single links are slower than their place in the network explains.
#pragma once

#include <map>

#include "bench/analysis/links/standards.h"

namespace shardbench {

struct SlowLink {
  MeasuredRoute measured;
  Standard standard;
};

class LinkScreen {
 public:
  LinkScreen(const Inquiry& inquiry, const Standards& standards);

  // By the speeds so far, the slowest first. One that misses several standards is listed for each.
  std::vector<SlowLink> slow_links() const;

 private:
  void hold_to(double expected, const MeasuredRoute& link, std::vector<SlowLink>& slow) const;
  std::vector<SlowLink> slower_than_a_detour() const;
  std::map<int, double> count_by_rank(const std::vector<SlowLink>& slow) const;
  void compare_hosts(std::vector<SlowLink>& slow) const;
  void compare_ways_across_rails(std::vector<SlowLink>& slow) const;

  const Inquiry& inquiry_;
  const RouteMap& map_;
  const Standards& standards_;
  // A node's mesh is no tree. By its design, this many links of a rank are slower than a detour.
  double usual_ = 0;
};

}  // namespace shardbench
