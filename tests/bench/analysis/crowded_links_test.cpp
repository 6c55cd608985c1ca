// Samples in which the full rounds slow many routes.
#include <gmock/gmock.h>

#include "bench/analysis/links/survey.h"
#include "kernels/random.h"

namespace shardbench {
namespace {

// A route's share of its rate, in a turn of that many.
using ShareInTurn = std::function<double(const Direction&, const Routes& turn)>;

struct SampledJob {
  std::vector<int> sizes = std::vector(33, 8);  // of the hosts
  int per_node = 1;
  double floor = 0;

  RouteMap map() const {
    std::vector<std::string> hosts;
    std::vector<std::string> nodes;
    for (int host = 0; host < std::ssize(sizes); ++host) {
      hosts.insert(hosts.end(), sizes[host], std::to_string(host));
      nodes.insert(nodes.end(), sizes[host], std::to_string(host / per_node));
    }
    return {hosts, nodes, {}};
  }

  Findings judge(const ShareInTurn& share) const {
    const RouteMap routes = map();
    uint64_t clock = 0;
    RouteSurvey survey(routes, [&](const Routes& turn) {
      std::vector<RouteSample> samples;
      for (const Direction& route : turn)
        samples.push_back({48 * share(route, turn) * (1 - 0.04 * random_unit(0, ++clock))});
      return samples;
    });
    Findings findings;
    survey.judge_bandwidth(false, {0.7, floor, 50, true, true}, findings);
    return findings;
  }
};

double oversubscribed(const Routes& turn) { return std::min(1.0, 36.0 / static_cast<double>(turn.size())); }

std::vector<int> named_ranks(const Findings& findings) {
  std::vector<int> ranks;
  for (const LinkFinding& each : findings.named)
    ranks.insert(ranks.end(), each.ranks.begin(), each.ranks.end());
  return ranks;
}

TEST(CrowdedSamples, JudgeEveryRankThoughSomeRestInTheRepeatedRounds) {
  SampledJob uneven{std::vector(64, 4)};
  uneven.sizes[0] = uneven.sizes[1] = 8;
  const SampledJob racks{std::vector(72, 4), 18};
  for (const auto& [job, step] : {std::pair{uneven, 7}, {racks, 4}}) {
    for (int slow = step; slow < 264; slow += step) {
      const Findings findings = job.judge([&](const Direction& route, const Routes& turn) {
        return std::min(oversubscribed(turn), route.from == slow || route.to == slow ? 0.2 : 1.0);
      });
      EXPECT_THAT(named_ranks(findings), testing::Contains(slow)) << slow;
    }
  }
}

TEST(CrowdedSamples, KeepASlowLinkAmongCollisionsAndCongestion) {
  const SampledJob job;
  const Direction slow = job.map().routes_in(job.map().turns() - 24).front();
  const auto collides = [](const Direction& route, const Routes& turn) {
    return turn.size() > 64 && random_unit(route.from / 8, route.to / 8) < 0.1 ? 0.33 : 1.0;
  };
  const auto congests = [](const Direction& /*route*/, const Routes& turn) { return oversubscribed(turn); };
  for (const auto& [others, share] : {std::pair<ShareInTurn, double>{collides, 0.5}, {congests, 0.05}}) {
    EXPECT_THAT(job.judge(others).named, testing::IsEmpty());
    const Findings findings =
        job.judge([&, &others = others, share = share](const Direction& route, const Routes& turn) {
          return route == slow ? share : others(route, turn);
        });
    EXPECT_THAT(named_ranks(findings), testing::UnorderedElementsAre(slow.from, slow.to));
  }
}

TEST(CrowdedSamples, ManyRanksBehindOneNicAreNoFault) {
  const Findings findings =
      SampledJob{std::vector(9, 32)}.judge([](const Direction& route, const Routes& turn) {
        return 1.0 / static_cast<double>(std::ranges::count(turn, route.from / 32,
                                                            [](Direction each) { return each.from / 32; }));
      });
  EXPECT_THAT(findings.named, testing::IsEmpty());
  EXPECT_THAT(findings.general, testing::IsEmpty());
}

}  // namespace
}  // namespace shardbench
