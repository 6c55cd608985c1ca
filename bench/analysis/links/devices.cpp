#include "bench/analysis/links/devices.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "bench/analysis/links/diagnosis.h"
#include "bench/cluster/hardware.h"
#include "bench/results/statistics.h"
#include "runtime/rank_names.h"

namespace shardbench {
namespace {

constexpr size_t kFromHost = 2;
// A data sheet's peak is out of reach, but a healthy device is well above this share of it.
constexpr double kLeastShareOfPeak = 0.4;

std::vector<std::string> hosts_of(const std::vector<DeviceRates>& devices) {
  std::vector<std::string> hosts;
  hosts.reserve(devices.size());
  for (const DeviceRates& device : devices) hosts.push_back(device.host);
  return hosts;
}

// A small job measures its suspects alone, and a large one a rank of each host at a time.
std::vector<std::vector<int>> turns_for(const std::map<int, double>& suspects,
                                        const std::vector<std::string>& hosts) {
  std::vector<std::vector<int>> turns;
  std::map<std::string, size_t> taken;
  for (const auto& [rank, best] : suspects) {
    const size_t turn = hosts.size() > kMostRanksForAllPairs ? taken[hosts[rank]]++ : turns.size();
    (turn == turns.size() ? turns.emplace_back() : turns[turn]).push_back(rank);
  }
  return turns;
}

void judge_rate(std::vector<DeviceRates>& devices, size_t rate, const std::vector<int>& ranks, bool on_gpus,
                double share, const MeasureDevices& measure, Findings& findings) {
  constexpr int kAttempts = 3;
  const DeviceRate& kind = kDeviceRates.at(rate);
  const std::vector<std::string> hosts = hosts_of(devices);
  std::vector<double> values(ranks.size());
  std::ranges::transform(ranks, values.begin(), [&](int rank) { return devices[rank].*kind.value; });
  const int healthy = ranks[healthy_among(values)];
  std::map<int, double> suspects;  // their best, when measured again
  for (const int rank : ranks) {
    // The ranks of one host share its CPU.
    if (devices[rank].*kind.value < share * devices[healthy].*kind.value &&
        (on_gpus || hosts[rank] != hosts[healthy]))
      suspects[rank] = 0;
  }
  // The two sides take turns, so that a busy moment cannot fall on one alone.
  double worst_healthy = INFINITY;
  for (int attempt = 0; attempt < kAttempts && !suspects.empty(); ++attempt) {
    for (const std::vector<int>& turn : turns_for(suspects, hosts)) {
      for (size_t i = 0; const double value : measure(turn, rate)) {
        const int rank = turn[i++];
        suspects[rank] = std::max(suspects[rank], value);
        devices[rank].*kind.value = std::max(value, devices[rank].*kind.value);
      }
    }
    worst_healthy = std::min(worst_healthy, measure({healthy}, rate).front());
    findings.cleared += static_cast<int>(
        std::erase_if(suspects, [&](const auto& each) { return each.second >= share * worst_healthy; }));
  }
  for (const auto& [rank, best] : suspects) {
    const std::string text =
        fmt::format("the device of {} is slow at {}: {:.4g} {}, against {:.4g} on {}",
                    describe_ranks({rank}, hosts), kind.name, best / kind.per_unit, kind.unit,
                    worst_healthy / kind.per_unit, describe_ranks({healthy}, hosts));
    // The pinned buffer lies where the rank happened to run, and every attempt uses the same one.
    if (rate == kFromHost && devices[rank].cpu_numa_nodes.size() > 1 &&
        best >= kBrokenShare * worst_healthy) {
      findings.warnings.push_back(text +
                                  ", but its buffer may lie on a far NUMA node; bind the rank to its GPU's");
    } else {
      findings.named.push_back({"device", {rank}, text});
    }
  }
}

}  // namespace

void judge_devices(std::vector<DeviceRates>& devices, bool on_gpus, double share,
                   const MeasureDevices& measure, Findings& findings) {
  std::map<std::string, std::vector<int>> by_model;
  for (int rank = 0; rank < std::ssize(devices); ++rank) by_model[devices[rank].name].push_back(rank);
  // A CPU's speed moves with the load beside it, and its copies twofold, so only its GEMM rates are judged.
  for (size_t rate = 0; rate < (on_gpus ? kDeviceRates.size() : 1); ++rate) {
    for (const auto& [model, ranks] : by_model)
      judge_rate(devices, rate, ranks, on_gpus, on_gpus ? share : share * share, measure, findings);
  }
}

SharesOfPeaks compare_with_peaks(const std::vector<DeviceRates>& devices, const Hardware& hardware,
                                 bool on_gpus, Findings& findings) {
  const std::array peaks{hardware.peak_flops_of(devices.front().gemm_dtype), hardware.memory_gbs,
                         hardware.host_to_device_gbs};
  SharesOfPeaks shares;
  for (size_t rate = 0; rate < peaks.size(); ++rate) {
    const DeviceRate& kind = kDeviceRates.at(rate);
    const std::optional<double> peak = peaks.at(rate);
    if (!peak) continue;
    std::vector<double> own;
    std::vector<int> low;
    for (int rank = 0; rank < std::ssize(devices); ++rank) {
      if (own.emplace_back(devices[rank].*kind.value / *peak) < kLeastShareOfPeak) low.push_back(rank);
    }
    const Spread spread = spread_of(own);
    shares.*kind.share = spread.median;
    if (low.empty()) continue;
    const std::string text =
        fmt::format("{}: {} reach as little as {:.1f}% of the peak of {}",
                    describe_ranks(low, hosts_of(devices)), kind.name, 100 * spread.least, hardware.name);
    // GPUs that share a PCIe switch copy from the host at half its rate each.
    if (on_gpus && rate != kFromHost) {
      findings.below_reference.push_back({"device", low, text});
    } else {
      findings.warnings.push_back(text);
    }
  }
  return shares;
}

}  // namespace shardbench
