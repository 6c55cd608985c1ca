#include <fmt/format.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

#include "bench/results/json.h"
#include "bench/results/links_result.h"
#include "bench/results/result_log.h"

namespace shardbench {
namespace {

class Saving : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder); }
  void TearDown() override { std::filesystem::remove_all(folder); }

  RunFiles files() const { return {.outputs = {.csv = folder / "rows.csv", .suite_folder = folder}}; }
  Json document(const char* name = "results.json") const { return Json::parse(std::ifstream(folder / name)); }
  static void add_one(ResultLog& log, int number) {
    CollectiveResult result{.outcome = {.name = fmt::format("case {}", number), .status = Status::Pass}};
    log.add(&result, [] {});
  }

  // By this process so far.
  static int64_t written_bytes() {
    std::ifstream counters("/proc/self/io");
    int64_t count = 0;
    for (std::string name; name != "wchar:" && counters >> name;) counters >> count;
    return count;
  }

  std::filesystem::path folder = std::filesystem::temp_directory_path() / fmt::format("saving-{}", getpid());
};

TEST_F(Saving, TenTimesTheResultsWriteAboutTenTimesTheBytes) {
  const auto bytes_for = [&](int results) {
    const int64_t before = written_bytes();
    ResultLog log(files());
    for (int number = 0; number < results; ++number) {
      add_one(log, number);
      // As after each stage of a suite.
      if (number % 14 == 0) log.update_run([&](RunRecord& run) { run.threads = number; });
    }
    log.complete();
    return written_bytes() - before;
  };
  const int64_t few = bytes_for(100);
  EXPECT_GT(few, 0);
  EXPECT_LE(bytes_for(1000), 11 * few);
}

TEST_F(Saving, TheFileIsWholeAfterEveryChangeAndOnlyItStays) {
  ResultLog log(files());
  for (int number = 0; number < 60; ++number) {
    // The head grows and shrinks.
    const std::string label(number % 7 == 0 ? 1 : 40 * number, 'x');
    if (number % 3 == 0) log.update_run([&](RunRecord& run) { run.label = label; });
    add_one(log, number);
    ASSERT_EQ(document(), Json::parse(log.text())) << number;
  }
  log.complete();
  EXPECT_EQ(document().at("results").size(), 60);
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    EXPECT_NE(entry.path().extension(), ".next");
}

TEST_F(Saving, WhatTheUserDoesToTheFileHarmsNeitherItNorTheirCopy) {
  ResultLog log(files());
  const std::filesystem::path path = folder / "results.json";
  int count = 0;
  const auto add_some = [&] {
    for (int i = 0; i < 3; ++i) {
      add_one(log, count++);
      ASSERT_EQ(document().at("results").size(), count);
    }
  };
  add_some();
  std::filesystem::create_hard_link(path, folder / "linked.json");
  add_some();
  std::filesystem::rename(path, folder / "moved.json");
  add_some();
  std::ofstream(path) << "{}";
  add_some();
  std::ifstream slow_reader(path);
  add_some();
  EXPECT_EQ(Json::parse(slow_reader).at("results").size(), 12);
  EXPECT_EQ(document("linked.json").at("results").size(), 3);
  EXPECT_EQ(document("moved.json").at("results").size(), 6);
}

TEST_F(Saving, ALongBurnInKeepsWhatIsNew) {
  ResultLog log(RunFiles{});
  const auto add = [&](int round, Status status, size_t bytes) {
    LinksResult result{
        .outcome = {.name = fmt::format("links (round {})", round), .status = status, .round = round},
        .note = std::string(bytes, 'x')};
    log.add(&result, [] {});
    return log.outcomes().size();
  };
  EXPECT_EQ(add(2, Status::Pass, size_t{32} << 20U), 1);
  EXPECT_EQ(add(3, Status::Pass, 0), 1);
  EXPECT_EQ(add(4, Status::Slow, 0), 2);
  EXPECT_EQ(add(5, Status::Slow, 0), 2);
  EXPECT_EQ(add(6, Status::Fail, 0), 3);
  EXPECT_EQ(log.run().results_not_kept, 2);
}

}  // namespace
}  // namespace shardbench
