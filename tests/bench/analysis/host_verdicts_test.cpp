#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gmock/gmock.h>

#include "bench/analysis/health.h"
#include "bench/analysis/history.h"
#include "bench/analysis/lost_hosts.h"
#include "kernels/random.h"
#include "tests/support/vectors.h"

namespace shardbench {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// "fail link-down a", with "?" after candidates.
std::vector<std::string> in_brief(const std::vector<Finding>& findings) {
  std::vector<std::string> lines;
  lines.reserve(findings.size());
  for (const Finding& each : findings) {
    lines.push_back(fmt::format("{} {} {}{}", word_for(each.severity), each.code, fmt::join(each.hosts, ","),
                                each.conclusive ? "" : "?"));
  }
  return lines;
}

// Hosts a, b, c and so on, with a healthy GPU and port each.
std::vector<RankDevice> healthy_hosts(int count) {
  std::vector<RankDevice> devices;
  devices.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    devices.push_back({.rank = rank,
                       .host = std::string(1, static_cast<char>('a' + rank)),
                       .name = "NVIDIA H100 80GB HBM3",
                       .host_network_gbs = 50,
                       .nic = NicPlacement{.path = kSamePcieSwitch},
                       .health = GpuHealth{.pcie_width = 16, .pcie_width_max = 16, .nvlinks_active = 18},
                       .transports = {"NET/IB/GDRDMA", "P2P/CUMEM"},
                       .ports = {{"mlx5_0", 1, true, true}}});
  }
  return devices;
}

std::vector<std::string> with_gpu(const GpuHealth& health, double seconds = 10) {
  std::vector<RankDevice> devices = healthy_hosts(3);
  devices[1].health = health;
  return in_brief(judge_health(devices, seconds));
}

std::vector<std::string> with_port(const ErrorCounters& errors, double seconds = 10) {
  std::vector<RankDevice> devices = healthy_hosts(3);
  devices[1].ports[0].errors = errors;
  return in_brief(judge_health(devices, seconds));
}

TEST(Health, AHostThatHasLostNvlsIsNamed) {
  std::vector<RankDevice> devices = healthy_hosts(3);
  devices[0].transports.emplace_back("NVLS");
  EXPECT_THAT(judge_transports(devices), IsEmpty());
  devices[1].transports.emplace_back("NVLS/failed");
  EXPECT_THAT(in_brief(judge_transports(devices)), ElementsAre("fail nvls-off b"));
}

TEST(Health, WhatIsUnknownOrOldRaisesNothing) {
  EXPECT_THAT(with_gpu({}), IsEmpty());
  EXPECT_THAT(with_gpu({.pcie_width_max = 16}), IsEmpty());
  EXPECT_THAT(with_gpu({.pcie_width = 1, .pcie_width_max = 16, .c2c = true}), IsEmpty());
  EXPECT_THAT(with_gpu({.errors = {{{"nvlink_replays", 9}, {"ecc_corrected", 900}}, {{"ecc_corrected", 5}}}}),
              IsEmpty());
  EXPECT_THAT(with_port({{{"link_downed", 3}, {"symbol_error", 5000}}}), IsEmpty());
}

TEST(Health, AGpusFaultNamesItsHost) {
  for (const char* name : {"ecc_uncorrected", "row_remap_pending", "row_remap_failed", "recovery_action"})
    EXPECT_THAT(with_gpu({.errors = {{{name, 1}}}}), ElementsAre("fail error-counter b")) << name;
  for (const char* name : {"nvlink_replays", "nvlink_recoveries", "nvlink_errors", "nvlinks_inactive"})
    EXPECT_THAT(with_gpu({.errors = {{}, {{name, 1}}}}), ElementsAre("fail error-counter b")) << name;
  EXPECT_THAT(with_gpu({.xids = {13, 79}}), ElementsAre("warn error-counter b", "fail error-counter b"));
  EXPECT_THAT(with_gpu({.throttled = {"power brake"}}), ElementsAre("fail throttled b"));
  EXPECT_THAT(with_gpu({.pcie_width = 8, .pcie_width_max = 16}), ElementsAre("fail narrow-pcie b"));
  EXPECT_THAT(with_gpu({.nvlinks_active = 16}), ElementsAre("fail link-down b"));
}

TEST(Health, ALimitGrowsWithTheRunButIsNeverLessThanAPeriods) {
  EXPECT_THAT(with_port({{}, {{"symbol_error", 120}}}, 1), IsEmpty());
  EXPECT_THAT(with_port({{}, {{"symbol_error", 121}}}, 3600), ElementsAre("fail error-counter b"));
  EXPECT_THAT(with_port({{}, {{"symbol_error", 200}}}, 7200), IsEmpty());
  EXPECT_THAT(with_port({{}, {{"link_downed", 1}}}, 1e6), ElementsAre("fail error-counter b"));
  EXPECT_THAT(with_gpu({.errors = {{}, {{"nvlink_crc_errors", 900}}}}), ElementsAre("warn error-counter b"));
  EXPECT_THAT(with_gpu({.errors = {{}, {{"nvlink_crc_errors", 1100}}}}), ElementsAre("fail error-counter b"));
}

TEST(Health, ABurstLateInALongRunShowsSinceTheLastLook) {
  std::vector<RankDevice> earlier = healthy_hosts(2);
  for (RankDevice& device : earlier) device.ports[0].errors.increases = {{"symbol_error", 400}};
  std::vector<RankDevice> now = earlier;
  now[1].ports[0].errors.increases = {{"symbol_error", 900}};
  EXPECT_THAT(judge_health(now, 8 * 3600), IsEmpty());
  EXPECT_THAT(in_brief(judge_health(since_look(earlier, now), 60)), ElementsAre("fail error-counter b"));
}

TEST(Health, AHostIsHeldToTheUsualPortsAndNotToTheMost) {
  std::vector<RankDevice> devices = healthy_hosts(3);
  devices[0].host_network_gbs = 75;
  EXPECT_THAT(judge_health(devices, 1), IsEmpty());
  devices[2].host_network_gbs.reset();
  devices[2].ports[0].active = false;
  EXPECT_THAT(in_brief(judge_health(devices, 1)), ElementsAre("fail link-down c"));
  EXPECT_THAT(judge_health(devices, 1).at(0).message, HasSubstr("mlx5_0 port 1 is not active"));
}

TEST(Transports, AFewHostsAreNamedAndAllOfThemAreTheJob) {
  for (const auto& [name, code] :
       {std::pair{"NET/Socket", "socket-fallback"}, {"NET/IB", "gdr-off"}, {"SHM", "p2p-off"}}) {
    std::vector<RankDevice> devices = healthy_hosts(3);
    EXPECT_THAT(judge_transports(devices), IsEmpty());
    devices[2].transports = {name};
    EXPECT_THAT(in_brief(judge_transports(devices)), ElementsAre(fmt::format("fail {} c", code)));
    for (RankDevice& device : devices) device.transports = {name};
    EXPECT_THAT(in_brief(judge_transports(devices)), ElementsAre(fmt::format("fail {} ?", code)));
    // Without a faster way.
    for (RankDevice& device : devices)
      device = {.rank = device.rank, .host = device.host, .transports = {name}};
    EXPECT_THAT(judge_transports(devices), IsEmpty());
  }
}

TEST(Silence, NamesTheHostThatIsCutOffFromEitherSide) {
  const std::vector<std::string> hosts{"a", "a", "b", "b", "c", "c", "d", "d"};
  EXPECT_THAT(blame_silence(0, {}, hosts), IsEmpty());
  EXPECT_THAT(in_brief(blame_silence(0, {4, 5}, hosts)), ElementsAre("fail unreachable c"));
  EXPECT_THAT(in_brief(blame_silence(4, {0, 1, 2, 3, 6, 7}, hosts)), ElementsAre("fail unreachable c"));
  EXPECT_THAT(in_brief(blame_silence(0, {1}, hosts)), ElementsAre("fail unreachable a"));
  EXPECT_THAT(in_brief(blame_silence(0, {4, 5, 6, 7}, hosts)), ElementsAre("fail unreachable a,b,c,d?"));
  EXPECT_THAT(in_brief(blame_silence(0, {1}, {"a", "b"})), ElementsAre("fail unreachable a,b?"));
}

// The rounds in which a fall is reported, for a round a second under 10% of noise.
std::vector<int> falls(int rounds, const std::function<double(int)>& rate, double seconds_a_round = 1) {
  History history;
  std::vector<int> found;
  for (int round = 0; round < rounds; ++round) {
    const double value = rate(round) * (1 - 0.1 * random_unit(3, round));
    if (!history.record_rate({"links", "GB/s", value, round * seconds_a_round}).fall.empty())
      found.push_back(round);
  }
  return found;
}

TEST(History, ReportsARateThatStaysLowOnce) {
  EXPECT_THAT(falls(900, [](int round) { return round < 600 ? 50 : 30; }), ElementsAre(603));
  EXPECT_THAT(falls(
                  4, [](int round) { return round < 1 ? 50 : 30; }, 100),
              ElementsAre(3));
  EXPECT_THAT(falls(900, [](int round) { return 50 - round / 40.0; }), testing::SizeIs(1));
}

TEST(History, ReportsNeitherABusyMomentNorWarmingUp) {
  EXPECT_THAT(falls(900, [](int round) { return round % 10 > 7 ? 5 : 50; }), IsEmpty());
  EXPECT_THAT(falls(
                  900, [](int round) { return round / 100 == 5 ? 5 : 50; }, 0.01),
              IsEmpty());
  EXPECT_THAT(falls(900, [](int round) { return round < 5 ? 50 : 43; }), IsEmpty());
  EXPECT_THAT(falls(900, [](int round) { return round < 5 ? 10 : 50; }), IsEmpty());
}

TEST(History, FallsWhereTheReportsPackageSays) {
  const Json all = test::read_vectors("degrading").at("series");
  for (const Json& series : all) {
    History history;
    std::vector<int> found;
    int round = 0;
    for (const Json& stretch : series["stretches"]) {
      for (int left = stretch[0]; left > 0; --left, ++round) {
        const double time_s = round * series["seconds_a_round"].get<double>();
        if (!history.record_rate({"links", "GB/s", stretch[1], time_s}).fall.empty()) found.push_back(round);
      }
    }
    EXPECT_EQ(Json(found), series["falls_in_rounds"]) << series["name"];
  }
}

TEST(History, CoversEveryRoundInFewPointsAndKeepsStagesApart) {
  History history;
  for (int round = 0; round < 10000; ++round) {
    history.record({"step", "tokens/s", round == 7777 ? 1.0 : 9.0, 1.0 * round, 0});
    EXPECT_FALSE(history.record_rate({"step", "tokens/s", 2, 1.0 * round, 1}).in_doubt);
  }
  const std::vector<HistoryPoint> points = history.series().at(0).points;
  int64_t rounds = 0;
  for (const HistoryPoint& point : points) {
    EXPECT_EQ(point.time_s, rounds);
    rounds += point.rounds;
    EXPECT_EQ(point.low, point.time_s <= 7777 && rounds > 7777 ? 1 : 9);
  }
  EXPECT_EQ(rounds, 10000);
  EXPECT_LE(points.size(), 256U);
}

}  // namespace
}  // namespace shardbench
