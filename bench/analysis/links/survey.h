// Measures the routes of a map, keeps their figures and judges them. It runs in one process.
#pragma once

#include <map>

#include "bench/analysis/links/findings.h"
#include "bench/analysis/links/route_case.h"

namespace shardbench {

struct RouteSample {
  double gbs = 0;        // from the median time
  double latency_s = 0;  // half the shortest round trip
  int64_t wrong = 0;
};

class RouteSurvey {
 public:
  // Of one turn, while all other ranks rest.
  using Measure = std::function<std::vector<RouteSample>(const Routes&)>;

  // Runs the map's rounds.
  RouteSurvey(const RouteMap& map, Measure measure);

  // Of the routes inside nodes, or of those between them. None if there are none.
  std::optional<RouteSummary> summarise(bool inside) const;
  // A healthy rank's best route's GB/s.
  std::optional<double> healthy_gbs(bool inside) const;
  // The counts of wrong elements.
  const std::map<Direction, int64_t>& wrong() const { return wrong_; }

  // These measure again whatever looks slow before they name it.
  void judge_bandwidth(bool inside, const RouteRules& rules, Findings& findings);
  // Slow is twice a healthy route's, after `added_s` is added to both.
  void judge_latency(bool inside, double added_s, Findings& findings);

  // Its rounds, its members and their routes.
  void write_to(LinksResult& result) const;

 private:
  std::vector<RouteSample> measure(const Routes& routes, bool kept);
  // Returns why it could not, or nothing.
  std::string judge(RouteCase routes, const std::function<double(const RouteSample&)>& speed_of,
                    Findings& findings);

  const RouteMap& map_;
  Measure measure_;
  RouteTable<RouteSample> samples_;
  std::map<Direction, int64_t> wrong_;
  int rounds_ = 0;
  int turns_ = 0;  // with those that measure again
};

}  // namespace shardbench
