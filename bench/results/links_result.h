#pragma once

#include "bench/results/collective_result.h"

namespace shardbench {

// Each is the best of several runs.
struct DeviceRates {
  int rank = 0;
  std::string host;
  std::string name;
  std::vector<int> cpu_numa_nodes;
  std::string gemm_dtype;
  double gemm_flops_per_s = 0;
  double memory_gbs = 0;
  double host_to_device_gbs = 0;
};

// The median device's shares of the peaks that are known.
struct SharesOfPeaks {
  static constexpr bool kInlined = true;

  std::optional<double> gemm_flops_per_s_share;
  std::optional<double> memory_gbs_share;
  std::optional<double> host_to_device_gbs_share;
};

struct LinkFinding {
  std::string what;  // "host", "device", "link" or "uplink"
  std::vector<int> ranks;
  std::string text;
  std::vector<std::string> hosts;
};

// Of the routes inside nodes, or of those between them.
struct RouteSummary {
  double typical_gbs = 0;
  double slowest_gbs = 0;
  double fastest_gbs = 0;
  double latency_s = 0;
  std::optional<int> p2p_channels_per_peer;
  std::optional<Ceiling> ceiling;
};

struct LinkMember {
  int rank = 0;
  std::string host;
};

// Sender by receiver, and empty where there is no route.
using LinkMatrix = std::vector<std::vector<Nullable<double>>>;

// Entry i of each list is of one route.
struct RouteList {
  std::vector<int> sender, receiver;
  std::vector<double> gbs, latency_s;
};

struct LinksResult {
  static constexpr std::string_view kKind = "links";

  Outcome outcome;
  std::vector<std::string> suspects;
  std::vector<LinkFinding> findings;
  int cleared = 0;  // by measuring again
  int64_t wrong = 0;
  std::optional<std::string> note;
  std::optional<RouteSummary> inside_nodes;
  std::optional<RouteSummary> between_nodes;
  SharesOfPeaks shares;
  int64_t bytes = 0;
  int rounds = 0;
  int further_rounds = 0;  // to measure again
  std::optional<std::string> nccl_launch_order;
  std::vector<LinkMember> members;
  std::vector<DeviceRates> devices;
  LinkMatrix matrix_gbs;
  LinkMatrix matrix_latency_s;
  std::optional<RouteList> routes;  // in place of the matrices, where only a sample of the pairs has met
};

}  // namespace shardbench
