// `links` and the result files on simulated clusters.
//
//   scale-bench clusters FIRST COUNT   judges seeded clusters of up to 2,048 hosts, and lists the misjudged
//   ones scale-bench largest FOLDER         writes a suite's files for 16,384 ranks
#include <fmt/format.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <set>

#include "bench/analysis/health.h"
#include "bench/harness/stopwatch.h"
#include "bench/results/result_log.h"
#include "bench/results/text.h"
#include "kernels/random.h"
#include "tests/support/simulated_cluster.h"

namespace shardbench::test {
namespace {

constexpr int kMostHosts = 2048;

std::string describe(const ClusterShape& shape) {
  constexpr std::array kNames{"rails", "leaves", "racks"};
  return fmt::format("{} hosts of {} on {} of {}, {}:1{}{}", shape.hosts, shape.per_host,
                     kNames.at(static_cast<size_t>(shape.wiring)), shape.per_leaf, shape.oversubscription,
                     shape.is_shuffled ? ", shuffled" : "", shape.rail_only ? ", rail-only" : "");
}

std::string describe(const std::vector<PlantedFault>& faults) {
  constexpr std::array kNames{"host", "NVLink", "NIC", "uplinks", "cable", "capacity"};
  std::vector<std::string> texts;
  texts.reserve(faults.size());
  for (const PlantedFault& fault : faults)
    texts.push_back(fmt::format("{} at {:.2f}", kNames.at(static_cast<size_t>(fault.part)), fault.share));
  return faults.empty() ? "none" : first_few(texts);
}

int judge_clusters(uint64_t first, uint64_t count) {
  SimulatedVerdict all;
  size_t planted = 0;
  size_t named = 0;
  int healthy = 0;
  int alarms = 0;
  int passed_sick = 0;
  int most_rounds = 0;
  for (uint64_t seed = first; seed < first + count; ++seed) {
    const ClusterShape shape = random_shape(seed, kMostHosts);
    const std::vector<PlantedFault> faults = random_faults(shape);
    const SimulatedVerdict one = simulate_links(shape, faults);
    const bool passes = one.findings.empty() && one.general.empty();
    planted += faults.size();
    named += faults.size() - one.missed.size();
    all.host_faults += one.host_faults;
    all.drained += one.drained;
    all.wrongly_bad += one.wrongly_bad;
    healthy += faults.empty() ? 1 : 0;
    alarms += faults.empty() && !passes ? 1 : 0;
    passed_sick += !faults.empty() && passes ? 1 : 0;
    if (one.result.routes) most_rounds = std::max(most_rounds, one.rounds());
    if (one.missed.empty() && one.wrongly_bad == 0 && passes == faults.empty()) continue;
    fmt::print("seed {}, {}: {} faults, missed {}; {} wrongly bad, {} findings {}\n", seed, describe(shape),
               faults.size(), describe(one.missed), one.wrongly_bad, one.findings.size(),
               first_few(one.general));
    if (faults.empty() && !one.findings.empty()) fmt::print("  {}\n", one.findings.front().message);
  }
  fmt::print("{} of {} faults named; {} of {} slow hosts and NICs drained; {} healthy hosts bad\n", named,
             planted, all.drained, all.host_faults, all.wrongly_bad);
  fmt::print("{} of {} healthy clusters failed, and {} sick ones passed; a sample took at most {} rounds\n",
             alarms, healthy, passed_sick, most_rounds);
  return all.wrongly_bad == 0 && 100 * named >= 99 * planted ? 0 : 1;
}

// With every figure that an H100 host gives.
RankDevice h100(const LinkMember& member) {
  const int gpu = member.rank % 8;
  const std::string nic = fmt::format("mlx5_{}", gpu);
  RankDevice device{
      .rank = member.rank,
      .host = member.host,
      .pid = 100000 + member.rank,
      .name = "NVIDIA H100 80GB HBM3",
      .memory_bytes = 85'029'158'912,
      .uuid = fmt::format("GPU-{:036x}", random_bits(0, member.rank)),
      .gpu = GpuDetails{std::to_string(gpu), "0000:1b:00.0", "9.0", "132", "13.0", "13.0", "2.28.9",
                        "implicit", "implicit"},
      .cpus = "0-55,112-167",
      .cpu_numa_nodes = {gpu / 4},
      .host_network_gbs = 400,
      .gpu_numa_node = gpu / 4,
      .nic = NicPlacement{nic, {nic}, "InfiniBand", 50, gpu / 4, kSamePcieSwitch},
      .health = GpuHealth{std::vector<std::string>(), 0, 0, 16, 16, 5, 5, 61, 18, "1650000000000", {}, 70},
      .transports = {"NET/IB/GDRDMA", "NVLS", "P2P/CUMEM"},
      .nccl_network = "IB"};
  for (const char* name : {"ecc_uncorrected", "row_remap_pending", "row_remap_failed", "recovery_action",
                           "page_retirement_pending", "pcie_replays", "nvlink_replays", "nvlink_recoveries",
                           "nvlink_crc_errors", "nvlinks_inactive"})
    device.health->errors.counters[name] = 0;
  for (int port = 0; port < 10 && gpu == 0; ++port) {
    Counters& counters =
        device.ports.emplace_back(PortHealth{fmt::format("mlx5_{}", port), 1, true, true}).errors.counters;
    for (const char* name : {"link_downed", "excessive_buffer_overrun_errors", "local_link_integrity_errors",
                             "rnr_nak_retry_err", "symbol_error", "link_error_recovery", "port_rcv_errors",
                             "port_xmit_discards", "local_ack_timeout_err"})
      counters[name] = 0;
  }
  return device;
}

// A sixtieth of the hosts, of the NICs and of the leaves' uplinks are slow.
std::vector<PlantedFault> some_of_each(const ClusterShape& shape) {
  using Part = PlantedFault::Part;
  const int ranks = shape.hosts * shape.per_host;
  std::vector<PlantedFault> faults;
  for (const auto& [part, count] :
       {std::pair{Part::Host, shape.hosts}, {Part::Nic, ranks}, {Part::Uplinks, ranks / shape.per_leaf}}) {
    for (int i = 0; i < count / 60; ++i) {
      faults.push_back({part, static_cast<int>(random_bits(1, faults.size()) % ranks),
                        0.85 - 0.6 * random_unit(2, faults.size())});
    }
  }
  return faults;
}

void write_files(const std::string& folder, SimulatedVerdict verdict) {
  make_writable_folder(folder);
  ResultLog log({.outputs = {.suite_folder = folder}});
  LinksResult& result = verdict.result;
  log.update_run([&](RunRecord& run) {
    run.origin = "simulated";
    run.backend = "cuda";
    run.ranks = static_cast<int>(result.members.size());
    for (const LinkMember& member : result.members) {
      if (member.rank % 8 == 0) run.hosts.push_back(member.host);
      run.devices.push_back(h100(member));
      const double share = 1 - 0.02 * random_unit(3, member.rank);
      result.devices.push_back({member.rank,
                                member.host,
                                run.devices.back().name,
                                {0},
                                "bf16",
                                700e12 * share,
                                2800 * share,
                                55 * share});
    }
  });
  log.set_health_findings(judge_health(log.run().devices, 60));
  std::set<std::string> suspects;
  for (const Finding& finding : verdict.findings) suspects.insert(finding.hosts.begin(), finding.hosts.end());
  result.suspects.assign(suspects.begin(), suspects.end());
  result.outcome = {.name = "links", .status = Status::Slow, .reason = verdict.findings.at(0).message};
  log.add_findings(verdict.findings);
  log.add(&result, [] {});
  log.complete();
}

int judge_largest(const std::string& folder) {
  for (const double oversubscription : {1.0, 4.0}) {
    for (const bool is_shuffled : {false, true}) {
      const ClusterShape shape{
          .hosts = kMostHosts, .oversubscription = oversubscription, .is_shuffled = is_shuffled};
      const std::vector<PlantedFault> faults = some_of_each(shape);
      const int healthy_rounds = simulate_links(shape, {}).rounds();
      const Stopwatch stopwatch;
      const SimulatedVerdict verdict = simulate_links(shape, faults);
      fmt::print(
          "{}: {} rounds if healthy; with {} faults {} rounds, {} named, {} wrongly bad, in {:.1f} s\n",
          describe(shape), healthy_rounds, faults.size(), verdict.rounds(),
          faults.size() - verdict.missed.size(), verdict.wrongly_bad, stopwatch.seconds());
      if (oversubscription == 1 && !is_shuffled) write_files(folder, verdict);
    }
  }
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  fmt::print("results.json has {}; the process took {} at most\n",
             format_bytes(static_cast<double>(std::filesystem::file_size(folder + "/results.json"))),
             format_bytes(1024 * static_cast<double>(usage.ru_maxrss)));  // NOLINT(*-union-access)
  return 0;
}

}  // namespace
}  // namespace shardbench::test

int main(int count, char** words) try {
  const std::vector<std::string> arguments(words + 1, words + count);
  if (arguments.size() == 3 && arguments[0] == "clusters")
    return shardbench::test::judge_clusters(std::stoull(arguments[1]), std::stoull(arguments[2]));
  if (arguments.size() == 2 && arguments[0] == "largest")
    return shardbench::test::judge_largest(arguments[1]);
  std::fputs("usage: scale-bench clusters FIRST COUNT, or scale-bench largest FOLDER\n", stderr);
  return 2;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 4;
}
