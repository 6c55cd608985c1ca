// A cluster of known shape and faults, whose links are computed and not measured.
#pragma once

#include "bench/analysis/links/survey.h"

namespace shardbench::test {

enum class Wiring {
  Rails,   // each rail of some hosts has a leaf switch
  Leaves,  // all NICs of some hosts share one
  Racks,   // rails, and NVLink between 18 hosts
};

struct ClusterShape {
  Wiring wiring = Wiring::Rails;
  int hosts = 0;
  int per_host = 8;
  int per_leaf = 32;  // hosts
  double oversubscription = 1;
  bool is_shuffled = false;  // the job's order of hosts is not that of the switches
  bool rail_only = false;
  bool is_rate_known = true;
  double far_share = 1;  // of the rate, that a route between leaves has by design
  uint64_t seed = 0;
};

struct PlantedFault {
  enum class Part {
    Host,      // all its NICs
    Nvlink,    // of all its GPUs
    Nic,       //
    Uplinks,   // every route that leaves the leaf
    Cable,     // one of its uplinks, and so the routes that are hashed to that
    Capacity,  // the uplinks' sum
  };

  Part part = Part::Host;
  int rank = 0;  // of the host, or under the leaf
  double share = 0;
  bool slows_sending = true, slows_receiving = true;
};

struct SimulatedVerdict {
  LinksResult result;
  std::vector<Finding> findings;
  std::vector<std::string> general;  // reasons not to pass that name nobody
  std::vector<PlantedFault> missed;  // no finding lists the rank, or for an uplink a rank behind it
  int host_faults = 0, drained = 0;  // of hosts and NICs, and those whose host is bad
  int wrongly_bad = 0;               // hosts

  int rounds() const { return result.rounds + result.further_rounds; }
};

// With 2% of noise, as a standard deviation.
SimulatedVerdict simulate_links(const ClusterShape& shape, const std::vector<PlantedFault>& faults);

// Sizes are spread evenly on a logarithmic scale.
ClusterShape random_shape(uint64_t seed, int most_hosts);
// Up to 5% of its hosts, NICs and uplinks together, but in nine clusters of ten at least one. They are slow
// by 15%, by half, or by anything from 15% to 90%, and in half of the clusters all alike.
std::vector<PlantedFault> random_faults(const ClusterShape& shape);

}  // namespace shardbench::test
