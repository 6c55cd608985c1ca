// The measurements of `links`.
#pragma once

#include <set>

#include "bench/analysis/links/devices.h"
#include "bench/analysis/links/survey.h"
#include "bench/harness/session.h"

namespace shardbench {

class RouteProbe {
 public:
  static int64_t memory_bytes(int64_t message_bytes) { return message_bytes + kMiB; }

  RouteProbe(Session& session, Compute& compute, const RouteMap& map, int64_t message_bytes, int warmup,
             int iters);

  // Collective. Measures disjoint routes at once, while the other ranks rest. A host may have routes with
  // only one host, which may be itself.
  std::vector<RouteSample> measure(const std::vector<Direction>& routes);
  // That NCCL has given to each of this rank's peers, or 0 if its log does not say.
  int channels_per_peer(bool inside_a_node) const { return channels_.at(inside_a_node ? 1 : 0); }

 private:
  using HostPair = std::pair<int, int>;

  HostPair hosts_of(const Direction& route) const;
  void connect(const std::vector<Direction>& routes);
  void connect_in_pairs(const std::vector<Direction>& routes);
  void open(std::vector<int> members);
  // On the two ranks. The sender gets the times, and the receiver the count of wrong elements.
  RouteSample take_part(const Direction& route);
  std::vector<double> round_trips(const Direction& route, const View& message, int count);

  Session& session_;
  Compute& compute_;
  const RouteMap& map_;
  Tensor message_, answer_;
  int warmup_;
  int iters_;
  Library* library_ = nullptr;
  std::vector<int> members_;  // of the library's communicator
  std::set<HostPair> connected_;
  std::set<std::pair<int, int>> connected_ranks_;
  std::array<int, 2> channels_{};
};

// Times this rank's device alone.
class DeviceProbe {
 public:
  explicit DeviceProbe(Session& session);

  int64_t memory_bytes() const;
  int64_t pinned_bytes() const { return copy_bytes_; }
  DType gemm_dtype() const { return dtype_; }
  // Entry `rate` of kDeviceRates: the best of several runs.
  double measure(Compute& compute, size_t rate) const;

 private:
  DType dtype_;
  int64_t side_;
  int64_t copy_bytes_;
  int launches_;  // in each run
};

}  // namespace shardbench
