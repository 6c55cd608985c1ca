#pragma once

#include <functional>
#include <optional>

#include "bench/analysis/links/route_table.h"

namespace shardbench {

// What routes are held to.
struct RouteRules {
  double share = 0;             // of a healthy route, below which one is slow
  double floor = 0;             // the user's threshold
  std::optional<double> rated;  // the line rate
  bool is_flat = false;         // the hardware is known to give every route that rate, while it is alone
  bool follows_spread = false;  // ranks that agree closely are held to a tighter share
  bool skips_named = false;     // it leaves out those who a finding names already
};

// One figure of the routes inside nodes, or of those between them.
struct RouteCase {
  std::string figure;  // "bandwidth"
  bool inside = false;
  RouteRules rules;
  RouteTable<double> speeds;  // from the full rounds. Higher is better.
  // Measures one turn, while all other ranks rest. Figures that are `kept` go into the result.
  std::function<std::vector<double>(const Routes&, bool kept)> measure;
  std::function<std::string(double speed)> shown;
};

}  // namespace shardbench
