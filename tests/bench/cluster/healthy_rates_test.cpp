#include "bench/cluster/healthy_rates.h"

#include <gtest/gtest.h>

#include <fstream>

#include "bench/cluster/hardware.h"
#include "bench/cluster/hardware_file.h"
#include "bench/commands/collectives/shape.h"
#include "bench/results/json.h"
#include "runtime/arithmetic.h"
#include "runtime/mesh.h"
#include "tests/support/vectors.h"

namespace shardbench {
namespace {

Spreading spread_over(int nodes, int ranks) {
  std::vector<std::string> names(ranks);
  for (int rank = 0; rank < ranks; ++rank) names[rank] = std::to_string(rank / (ranks / nodes));
  return {first_ranks(ranks), names};
}

Routine routine_of(const Json& run) {
  return static_cast<Routine>(std::ranges::find(kRoutineNames, run["collective"].get<std::string>()) -
                              kRoutineNames.begin());
}

double least_gbs(const std::string& gpu, int nodes, int ranks, Routine routine, int64_t bytes,
                 bool published = true) {
  const Hardware hardware = load_hardware(gpu);
  const double bus_bytes =
      static_cast<double>(bytes) * shape_of({.routine = routine}, bytes, 0, ranks, 0).bus_factor;
  return least_busbw(&hardware, spread_over(nodes, ranks), {routine, bytes, bus_bytes, 20e-6, published})
      .value_or(LeastRate{NAN})
      .gbs;
}

TEST(HealthyRates, NoPublishedRunFallsShortOfItsKindOrOfTheLineRate) {
  const Json runs = Json::parse(std::ifstream(SHARDBENCH_SOURCE_DIR "/reports/data/healthy.json")).at("runs");
  ASSERT_GT(runs.size(), 20U);
  for (const Json& run : runs) {
    const Routine routine = routine_of(run);
    for (const auto& [mebibytes, busbw] : run["busbw_gbs"].items()) {
      const auto least = [&, bytes = std::stoll(mebibytes) * kMiB](bool published) {
        return least_gbs(run["gpu"], run["nodes"], run["ranks"], routine, bytes, published);
      };
      EXPECT_LT(least(false), 0.8 * busbw.get<double>()) << run;
      EXPECT_LT(least(true), 0.8 * busbw.get<double>()) << run;
      EXPECT_GT(least(true), 0.49 * busbw.get<double>()) << run;
    }
  }
}

TEST(HealthyRates, AreThoseOfTheReportsPackage) {
  const Json cases = test::read_vectors("healthy_rates").at("cases");
  for (const Json& each : cases) {
    const double least = least_gbs(each["hardware"], each["nodes"], each["ranks"], routine_of(each),
                                   each["mebibytes"].get<int64_t>() * kMiB, each["published"]);
    if (each["least_gbs"].is_null()) {
      EXPECT_TRUE(std::isnan(least)) << each;
    } else {
      EXPECT_NEAR(least / each["least_gbs"].get<double>(), 1, 1e-4) << each;
    }
  }
}

TEST(HealthyRates, ARunIsHeldOnlyToItsOwnKind) {
  EXPECT_NEAR(least_gbs("h100", 1, 8, Routine::AllReduce, kGiB), 290, 1);
  EXPECT_LT(least_gbs("h200", 1, 8, Routine::AllReduce, 16 * kGiB), 367.2);  // without NVLS
  EXPECT_LT(least_gbs("h100", 1, 8, Routine::AllReduce, kMiB), 10);
  EXPECT_LT(least_gbs("h100-pcie", 1, 8, Routine::AllReduce, kGiB), 6.3);
  EXPECT_LT(least_gbs("h100-hdr", 10, 80, Routine::AllReduce, 4 * kGiB), 50);
  EXPECT_LT(least_gbs("a100", 1, 2, Routine::AllReduce, kGiB), 30);  // two of four GPUs without a switch
  EXPECT_GT(least_gbs("h100", 3, 24, Routine::AllReduce, 256 * kMiB), 0.2 * 400);
}

}  // namespace
}  // namespace shardbench
