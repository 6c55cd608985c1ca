#include "tests/standin/fabric.h"

#include <algorithm>
#include <map>
#include <set>

#include "tests/standin/devices.h"
#include "tests/standin/rules.h"

namespace standin {
namespace {

constexpr int kNvlinkChannels = 32;
// Published runs of sendrecv between H100 hosts reach 39.6 GB/s on two channels.
constexpr double kChannelGbs = 20;

bool is_rail_only() { return setting("SHARDBENCH_STANDIN_NETWORK") == "rail-only"; }

}  // namespace

Endpoint own_endpoint(size_t host) {
  const std::string fabric = setting("NCCL_MNNVL_ENABLE") == "0" ? "" : setting("SHARDBENCH_STANDIN_FABRIC");
  return {host, fabric.empty() ? host : std::hash<std::string>()(fabric), current_gpu(), rates()};
}

int Fabric::channels_per_peer() const {
  const auto is_near = [&](const Endpoint& each) {
    return each.nvlink_domain == members.front().nvlink_domain;
  };
  if (std::ranges::all_of(members, is_near)) return kNvlinkChannels;
  return channels_per_net_peer > 0 ? channels_per_net_peer : members.size() > 32 ? 1 : 2;
}

double Fabric::seconds_for(int from, int to, size_t bytes) const {
  const Endpoint& a = members[from];
  const Endpoint& b = members[to];
  // With PXN a message leaves by the NIC of the member that is on the receiver's rail.
  const auto relay = std::ranges::find_if(members, [&](const Endpoint& each) {
    return each.host == a.host && each.gpu == b.gpu && setting("NCCL_P2P_PXN_LEVEL") != "0";
  });
  const double nic_gbs = (relay == members.end() ? a : *relay).rates.nic_gbs;
  const double link = a.nvlink_domain == b.nvlink_domain ? std::min(a.rates.nvlink_gbs, b.rates.nvlink_gbs)
                                                         : std::min(nic_gbs, b.rates.nic_gbs);
  return std::max(a.rates.latency_s, b.rates.latency_s) +
         static_cast<double>(bytes) / std::min(link, channels_per_peer() * kChannelGbs) / 1e9;
}

double Fabric::multicast_share(int member) const {
  const auto neighbours = std::ranges::count(members, members[member].host, &Endpoint::host);
  return neighbours < 2 ? 0
                        : (setting("NCCL_RUNTIME_CONNECT") == "0" ? 2 : 1) / static_cast<double>(neighbours);
}

bool Fabric::can_connect() const {
  std::map<size_t, std::set<int>> gpus;
  for (const Endpoint& member : members) gpus[member.nvlink_domain].insert(member.gpu);
  return !is_rail_only() ||
         std::ranges::all_of(gpus, [&](const auto& domain) { return domain.second == gpus.begin()->second; });
}

// A sender can borrow the adapter on the receiver's rail.
bool Fabric::has_route(int from, int to) const {
  return !is_rail_only() || members[from].nvlink_domain == members[to].nvlink_domain ||
         members[from].gpu == members[to].gpu || setting("NCCL_P2P_PXN_LEVEL") != "0" ||
         setting("NCCL_CROSS_NIC") == "0";
}

}  // namespace standin
