#include "bench/analysis/health.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <set>

#include "bench/cluster/nccl_log.h"
#include "bench/results/text.h"
#include "runtime/rank_names.h"

namespace shardbench {
namespace {

// The limits are those of NVIDIA's DCGM and NVSentinel.
struct CounterRule {
  const char* name;
  Severity severity = Severity::Fail;
  double limit = 0;  // of its increase, in each period
  double period_s = 1;
};

// These fail even if they rose before the run.
constexpr std::array kStandingFaults{"ecc_uncorrected", "row_remap_pending", "row_remap_failed",
                                     "recovery_action"};

constexpr std::array<CounterRule, 17> kCounterRules{{{"page_retirement_pending", Severity::Warn},
                                                     {"pcie_replays", Severity::Warn, 31, 60},
                                                     {"nvlinks_inactive"},
                                                     {"nvlink_replays"},
                                                     {"nvlink_recoveries"},
                                                     {"nvlink_errors"},
                                                     {"nvlink_crc_errors", Severity::Fail, 100},
                                                     {"nvlink_crc_errors", Severity::Warn},
                                                     {"link_downed"},
                                                     {"excessive_buffer_overrun_errors"},
                                                     {"local_link_integrity_errors"},
                                                     {"rnr_nak_retry_err"},
                                                     {"symbol_error", Severity::Fail, 120, 3600},
                                                     {"link_error_recovery", Severity::Warn, 5, 60},
                                                     {"port_rcv_errors", Severity::Warn, 10},
                                                     {"port_xmit_discards", Severity::Warn, 100},
                                                     {"local_ack_timeout_err", Severity::Warn, 1}}};

// After these a GPU needs a reset at least. The others may be a program's doing.
constexpr std::array<int64_t, 17> kFatalXids{46,  48,  62,  64,  74,  79,  95,  109, 110,
                                             119, 120, 136, 140, 143, 155, 156, 158};

// One finding for each host, code and severity.
class HostFindings {
 public:
  // `rank` is unset for a part of the host.
  void add(const char* code, const std::string& host, std::optional<int> rank, const std::string& text,
           Severity severity = Severity::Fail) {
    Parts& parts = parts_[{host, code, severity}];
    parts.texts.push_back(rank ? fmt::format("the GPU of rank {} {}", *rank, text) : text);
    if (rank) parts.ranks.insert(*rank);
  }

  std::vector<Finding> all() const {
    std::vector<Finding> findings;
    for (const auto& [key, parts] : parts_) {
      const auto& [host, code, severity] = key;
      findings.push_back(make_finding(code, {host}, true,
                                      fmt::format("on {}, {}", host, first_few(parts.texts, "; ")),
                                      {parts.ranks.begin(), parts.ranks.end()}));
      findings.back().severity = severity;
    }
    return findings;
  }

 private:
  struct Parts {
    std::vector<std::string> texts;
    std::set<int> ranks;
  };
  std::map<std::tuple<std::string, std::string, Severity>, Parts> parts_;
};

// By the first rule that each breaks.
std::vector<std::pair<std::string, Severity>> broken_limits(const ErrorCounters& errors, double seconds) {
  std::vector<std::pair<std::string, Severity>> broken;
  for (const char* name : kStandingFaults) {
    if (const auto found = errors.counters.find(name); found != errors.counters.end() && found->second > 0)
      broken.emplace_back(fmt::format("has {} at {}, where a healthy one has 0", name, found->second),
                          Severity::Fail);
  }
  for (const auto& [name, increase] : errors.increases) {
    for (const CounterRule& rule : kCounterRules) {
      const double limit = rule.limit * std::max(seconds / rule.period_s, 1.0);
      if (name != rule.name || static_cast<double>(increase) <= limit) continue;
      broken.emplace_back(fmt::format("counted {} more {} in {:.0f} s, against a limit of {:.0f}", increase,
                                      name, seconds, limit),
                          rule.severity);
      break;
    }
  }
  return broken;
}

void judge_gpu(const RankDevice& device, const GpuHealth& health, double seconds, HostFindings& findings) {
  const auto add = [&](const char* code, const std::string& text, Severity severity = Severity::Fail) {
    findings.add(code, device.host, device.rank, text, severity);
  };
  for (const auto& [text, severity] : broken_limits(health.errors, seconds))
    add("error-counter", text, severity);
  for (const int64_t xid : health.xids) {
    add("error-counter", fmt::format("reported XID {}", xid),
        std::ranges::count(kFatalXids, xid) > 0 ? Severity::Fail : Severity::Warn);
  }
  if (!health.throttled.empty()) {
    add("throttled", fmt::format("was throttled ({}){}", fmt::join(health.throttled, ", "),
                                 health.hottest_c ? fmt::format(" at up to {} C", *health.hottest_c) : ""));
  }
  if (health.has_narrow_pcie()) {
    add("narrow-pcie", fmt::format("has a PCIe link of x{}, and not x{}", health.pcie_width.value_or(0),
                                   health.pcie_width_max.value_or(0)));
  }
}

void judge_ports(const RankDevice& device, double seconds, HostFindings& findings) {
  for (const PortHealth& port : device.ports) {
    if (!port.used) continue;
    const std::string name = fmt::format("{} port {} ", port.nic, port.port);
    if (port.went_down) findings.add("link-down", device.host, {}, name + "went down during the run");
    for (const auto& [text, severity] : broken_limits(port.errors, seconds))
      findings.add("error-counter", device.host, {}, name + text, severity);
  }
}

// Calls `report` for each rank that has less than half or more of the ranks of its model have.
void compare_with_peers(const std::vector<RankDevice>& devices,
                        const std::function<std::optional<double>(const RankDevice&)>& figure,
                        const std::function<void(const RankDevice&, double own, double usual)>& report) {
  std::map<std::string, std::vector<double>> by_model;
  for (const RankDevice& device : devices) {
    if (const std::optional<double> own = figure(device)) by_model[device.name].push_back(*own);
  }
  for (auto& [model, figures] : by_model) std::ranges::sort(figures);
  for (const RankDevice& device : devices) {
    const std::optional<double> own = figure(device);
    const std::vector<double>& all = by_model[device.name];
    if (own && *own < all[all.size() / 2]) report(device, *own, all[all.size() / 2]);
  }
}

void find_missing_links(const std::vector<RankDevice>& devices, HostFindings& findings) {
  compare_with_peers(
      devices,
      [](const RankDevice& device) -> std::optional<double> {
        return device.health ? device.health->nvlinks_active : std::nullopt;
      },
      [&](const RankDevice& device, double own, double usual) {
        findings.add("link-down", device.host, device.rank,
                     fmt::format("has {:g} active NVLinks, and its peers {:g}", own, usual));
      });
  compare_with_peers(
      devices,
      [](const RankDevice& device) {
        return device.ports.empty() ? std::nullopt : std::optional(device.host_network_gbs.value_or(0));
      },
      [&](const RankDevice& device, double own, double usual) {
        std::string text =
            fmt::format("the active RDMA ports add up to {:g} GB/s, and its peers' to {:g}", own, usual);
        for (const PortHealth& port : device.ports) {
          if (port.used && !port.active)
            text += fmt::format("; {} port {} is not active", port.nic, port.port);
        }
        findings.add("link-down", device.host, {}, text);
      });
}

bool has_transport(const RankDevice& device, std::string_view start, std::string_view end = "") {
  return std::ranges::any_of(device.transports, [&](const std::string& name) {
    return name.starts_with(start) && name.ends_with(end);
  });
}

struct SlowTransport {
  const char* code;
  const char* what;
  std::function<bool(const RankDevice&)> is_taken;
  // Whether the rank's own hardware shows that a faster one is there.
  std::function<bool(const RankDevice&)> is_needless;
};

// Hosts that differ from most others are named. Where most are alike, the cause is the job's or the image's.
void judge_transport(const std::vector<RankDevice>& devices, const SlowTransport& transport,
                     std::vector<Finding>& findings) {
  std::vector<std::string> hosts;
  std::map<std::string, std::vector<int>> slow;
  std::vector<int> needless;
  for (const RankDevice& device : devices) {
    hosts.push_back(device.host);
    if (!transport.is_taken(device)) continue;
    slow[device.host].push_back(device.rank);
    if (transport.is_needless(device)) needless.push_back(device.rank);
  }
  const auto text = [&](const std::vector<int>& ranks) {
    return fmt::format("{}: {}", describe_ranks(ranks, hosts), transport.what);
  };
  if (2 * slow.size() < std::set(hosts.begin(), hosts.end()).size()) {
    for (const auto& [host, ranks] : slow)
      findings.push_back(
          make_finding(transport.code, {host}, true, text(ranks) + ", unlike on most hosts", ranks));
  } else if (!needless.empty()) {
    findings.push_back(
        make_finding(transport.code, {}, false, text(needless) + ", though the hardware has a faster way"));
  }
}

}  // namespace

std::vector<Finding> judge_health(const std::vector<RankDevice>& devices, double seconds) {
  HostFindings findings;
  for (const RankDevice& device : devices) {
    if (device.health) judge_gpu(device, *device.health, seconds, findings);
    judge_ports(device, seconds, findings);
  }
  find_missing_links(devices, findings);
  return findings.all();
}

std::vector<RankDevice> since_look(const std::vector<RankDevice>& earlier, std::vector<RankDevice> devices) {
  const auto subtract = [](const ErrorCounters& before, ErrorCounters& errors) {
    for (const auto& [name, increase] : before.increases) errors.increases[name] -= increase;
  };
  for (const RankDevice& before : earlier) {
    RankDevice& device = devices.at(before.rank);
    if (before.health && device.health) subtract(before.health->errors, device.health->errors);
    for (size_t i = 0; i < before.ports.size(); ++i)
      subtract(before.ports[i].errors, device.ports.at(i).errors);
  }
  return devices;
}

std::vector<Finding> judge_transports(const std::vector<RankDevice>& devices) {
  std::set<std::string> with_rdma;
  for (const RankDevice& device : devices) {
    if (std::ranges::any_of(device.ports, &PortHealth::active)) with_rdma.insert(device.host);
  }
  const std::array<SlowTransport, 4> transports{
      {{"socket-fallback", "NCCL takes TCP sockets",
        [](const RankDevice& device) { return has_transport(device, "NET/Socket"); },
        [&](const RankDevice& device) { return with_rdma.contains(device.host); }},
       {"gdr-off", "network traffic passes through host memory, without GPUDirect RDMA",
        [](const RankDevice& device) {
          return has_transport(device, "NET/") && !has_transport(device, "NET/Socket") &&
                 !has_transport(device, "NET/", "/GDRDMA");
        },
        [](const RankDevice& device) { return device.nic && device.nic->path == kSamePcieSwitch; }},
       {"nvls-off", "NCCL could not bind multicast memory, and reduces without the NVSwitch (NVLS)",
        [](const RankDevice& device) { return has_transport(device, kFailedNvls); },
        [](const RankDevice& /*device*/) { return true; }},
       {"p2p-off", "GPUs of one host talk through host memory, without GPUDirect P2P",
        [](const RankDevice& device) {
          return has_transport(device, "SHM") && !has_transport(device, "P2P");
        },
        // A bridge joins a card to only some others.
        [](const RankDevice& device) {
          constexpr int kLinksOfABoard = 8;
          const auto is_named = [&](const char* word) { return device.name.find(word) != std::string::npos; };
          return device.health && device.health->nvlinks_active.value_or(0) >= kLinksOfABoard &&
                 !is_named("PCI") && !is_named("NVL");
        }}}};
  std::vector<Finding> findings;
  for (const SlowTransport& transport : transports) judge_transport(devices, transport, findings);
  return findings;
}

}  // namespace shardbench
