#include <gmock/gmock.h>

#include <set>

#include "tests/support/simulated_cluster.h"

namespace shardbench::test {
namespace {

using Part = PlantedFault::Part;

// Each host that a finding lists, with "?" after a suspect.
std::set<std::string> accused(const SimulatedVerdict& verdict) {
  std::set<std::string> hosts(verdict.general.begin(), verdict.general.end());
  for (const Finding& finding : verdict.findings) {
    for (const std::string& host : finding.hosts) hosts.insert(host + (finding.conclusive ? "" : "?"));
  }
  return hosts;
}

TEST(Samples, TakeAsManyRoundsAtAnySizeAndSmallJobsKeepTheirMatrix) {
  const LinksResult small = simulate_links({.hosts = 32}, {}).result;
  EXPECT_EQ(small.rounds, 255);
  EXPECT_EQ(small.matrix_gbs.size(), 256);
  EXPECT_FALSE(small.routes);
  for (const int hosts : {33, 256}) {
    const SimulatedVerdict verdict = simulate_links({.hosts = hosts}, {});
    EXPECT_EQ(verdict.result.rounds, 28);
    EXPECT_THAT(verdict.result.matrix_gbs, testing::IsEmpty());
    const RouteList routes = verdict.result.routes.value_or(RouteList());
    EXPECT_EQ(std::set(routes.sender.begin(), routes.sender.end()).size(), 8 * hosts);
    EXPECT_THAT(accused(verdict), testing::IsEmpty());
  }
}

TEST(Samples, TellASlowNicFromASlowUplinkInAnyOrderOfHosts) {
  for (const bool is_shuffled : {false, true}) {
    for (const Wiring wiring : {Wiring::Rails, Wiring::Leaves}) {
      const ClusterShape shape{
          .wiring = wiring, .hosts = 256, .per_host = 2, .per_leaf = 8, .is_shuffled = is_shuffled};
      const SimulatedVerdict verdict = simulate_links(
          shape, {{Part::Uplinks, 40, 0.85}, {Part::Nic, 301, 0.85}, {Part::Host, 500, 0.85, false}});
      EXPECT_THAT(verdict.missed, testing::IsEmpty());
      EXPECT_EQ(verdict.drained, 2);
      EXPECT_EQ(verdict.wrongly_bad, 0);
      EXPECT_EQ(accused(verdict).size(), 8 + 2);
    }
  }
}

TEST(Samples, ARackBehindASlowUplinkIsSuspectAndNotBad) {
  const SimulatedVerdict verdict = simulate_links(
      {.wiring = Wiring::Racks, .hosts = 90, .per_host = 4, .per_leaf = 18}, {{Part::Uplinks, 1, 0.5}});
  EXPECT_THAT(accused(verdict), testing::AllOf(testing::SizeIs(18), testing::Each(testing::EndsWith("?"))));
}

TEST(Samples, ALeafThatHasLostMostUplinksIsNamedThoughEachRouteIsFastAlone) {
  const SimulatedVerdict verdict =
      simulate_links({.hosts = 256, .per_host = 2}, {{Part::Capacity, 250, 0.25}});
  EXPECT_THAT(verdict.missed, testing::IsEmpty());
  EXPECT_THAT(accused(verdict), testing::Each(testing::AllOf(testing::Ge("node0096"), testing::Lt("node0128"),
                                                             testing::EndsWith("?"))));
}

TEST(Samples, ALeafThatHasLostNearlyAllUplinksIsNamedInASmallOrOversubscribedJob) {
  for (const double oversubscription : {1, 2}) {
    const ClusterShape shape{
        .wiring = Wiring::Leaves, .hosts = 64, .per_leaf = 8, .oversubscription = oversubscription};
    EXPECT_THAT(simulate_links(shape, {{Part::Capacity, 250, 0.05}}).missed, testing::IsEmpty());
  }
}

TEST(Samples, ManySmallLeavesThatAreEquallySlowAndScatteredMakeNoHostBad) {
  for (uint64_t seed = 0; seed < 4; ++seed) {
    std::vector<PlantedFault> faults(12, {Part::Uplinks, 0, 0.5});
    for (int i = 0; i < std::ssize(faults); ++i) faults[i].rank = 100 * i;
    const SimulatedVerdict verdict = simulate_links(
        {.hosts = 2048, .per_host = 1, .per_leaf = 8, .is_shuffled = true, .seed = seed}, faults);
    EXPECT_THAT(verdict.missed, testing::IsEmpty());
    EXPECT_EQ(verdict.wrongly_bad, 0);
  }
}

TEST(Samples, ARankWhoseFewRoutesAllTakeOneBadCableIsNotBad) {
  const ClusterShape shape = random_shape(2197, 2048);
  EXPECT_EQ(simulate_links(shape, random_faults(shape)).wrongly_bad, 0);
}

TEST(Samples, DistanceAndOversubscriptionAreNoFaultAndHideNone) {
  for (ClusterShape shape :
       {ClusterShape{.is_rate_known = false, .far_share = 0.5}, ClusterShape{.oversubscription = 4},
        ClusterShape{.oversubscription = 4, .is_rate_known = false}}) {
    for (const bool is_shuffled : {false, true}) {
      shape.hosts = 256;
      shape.per_host = 2;
      shape.is_shuffled = is_shuffled;
      EXPECT_THAT(accused(simulate_links(shape, {})), testing::IsEmpty());
      const SimulatedVerdict verdict = simulate_links(shape, {{Part::Nic, 77, 0.85 * shape.far_share}});
      EXPECT_EQ(verdict.drained, 1);
      EXPECT_EQ(accused(verdict).size(), 1);
    }
  }
}

TEST(SimulatedClusters, HaveTheirFaultsNamedAndNoHealthyHostCalledBad) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const ClusterShape shape = random_shape(seed, 160);
    const std::vector<PlantedFault> faults = random_faults(shape);
    const SimulatedVerdict verdict = simulate_links(shape, faults);
    EXPECT_THAT(verdict.missed, testing::IsEmpty()) << seed;
    EXPECT_EQ(verdict.wrongly_bad, 0) << seed;
    EXPECT_EQ(accused(verdict).empty(), faults.empty()) << seed;
  }
}

}  // namespace
}  // namespace shardbench::test
