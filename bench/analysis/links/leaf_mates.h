// In a sample, a healthy rank behind a slow uplink may have met nobody under its own leaf switch, and then
// looks like a slow NIC. Such ranks are equally slow, and fast with each other.
#pragma once

#include "bench/analysis/links/standards.h"

namespace shardbench {

// Lets ranks whose best route is slow meet others that are about as slow. Returns those that have had no time
// to try every leaf that is known to be, or, where leaves are scattered over the job, enough such ranks.
std::set<int> seek_leaf_mates(Inquiry& inquiry, const Standards& standards);

}  // namespace shardbench
