// From bad routes to who is to blame. It measures nothing.
#pragma once

#include <set>

#include "bench/analysis/links/routes.h"

namespace shardbench {

// "from rank 1 on a to rank 9 on b"
std::string describe_route(const Direction& route, const std::vector<std::string>& hosts);
// "host a", "rank 1 on a" or "the link of ranks 1, 9 on a, b"
std::string describe_culprit(const std::string& what, const std::vector<int>& ranks,
                             const std::vector<std::string>& hosts);

struct Culprit {
  std::string what;  // "host", "device" or "link"
  std::vector<int> ranks;
  Direction route;  // the first of its bad routes
};

// An end is the cause of its bad routes if most of those partners have fewer.
std::set<int> common_ends(const Routes& routes);
// The common ends, and of the other routes one link for each pair of hosts, which shares its cables.
std::vector<Culprit> blame_routes(const Routes& routes, const RouteMap& map);

// The index of a good value that is no outlier: the upper quartile's. Up to three quarters may be bad.
size_t healthy_among(const std::vector<double>& values);

}  // namespace shardbench
