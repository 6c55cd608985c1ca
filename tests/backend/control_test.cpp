// The host-side messages that carry the verdicts.
#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "tests/backend/conformance.h"

namespace shardbench::test {
namespace {

class ControlPlane : public Conformance {
 protected:
  // With zero bytes in it, and of another length on each rank.
  static std::string text_of(int source, int length) {
    std::string text(length * (source + 1), '\0');
    for (size_t i = 0; i < text.size(); ++i) text[i] = static_cast<char>(i * (source + 1) % 251);
    return text;
  }

  // All ranks, all in reverse, and those of this rank's parity.
  std::vector<std::vector<int>> groups() const {
    std::vector<int> alike = everyone;
    std::erase_if(alike, [&](int other) { return other % 2 != rank % 2; });
    return {everyone, {everyone.rbegin(), everyone.rend()}, alike};
  }

  std::optional<AgreedError> outcome_of(const std::function<void()>& work) {
    try {
      control.agree("test", work);
    } catch (const AgreedError& error) {
      return error;
    }
    return {};
  }
};

// The last is more than MPI sends without a matching receive.
constexpr std::array kLengths{0, 1, 300001};

TEST_F(ControlPlane, BroadcastGivesTheFirstRanksBytes) {
  for (const std::vector<int>& group : groups()) {
    for (const int length : kLengths) {
      const std::string own = rank == group.front() ? text_of(rank, length) : "to be replaced";
      EXPECT_TRUE(control.broadcast("test", own, group) == text_of(group.front(), length)) << length;
    }
  }
}

TEST_F(ControlPlane, GatherKeepsTheOrderOfTheList) {
  for (const std::vector<int>& group : groups()) {
    for (const int length : kLengths) {
      std::vector<std::string> wanted(rank == group.front() ? group.size() : 0);
      for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = text_of(group[i], length);
      EXPECT_TRUE(control.gather("test", text_of(rank, length), group) == wanted) << length;
    }
  }
}

TEST_F(ControlPlane, MaxIsByElement) {
  EXPECT_EQ(control.max("test", {rank + 0.1, -1.5 - rank, rank == size / 2 ? HUGE_VAL : 0}),
            (std::vector{size - 1 + 0.1, -1.5, HUGE_VAL}));
  EXPECT_TRUE(control.max("test", {}).empty());
}

TEST_F(ControlPlane, SumIsExact) {
  constexpr int64_t kBeyondDoubles = (int64_t{1} << 55) + 1;
  EXPECT_EQ(control.sum("test", {kBeyondDoubles, -rank}),
            (std::vector<int64_t>{size * kBeyondDoubles, -size * (size - 1) / 2}));
  EXPECT_TRUE(control.sum("test", {}).empty());
}

TEST_F(ControlPlane, AgreeRunsTheWorkOnce) {
  int runs = 0;
  EXPECT_FALSE(outcome_of([&] { ++runs; }).has_value());
  EXPECT_EQ(runs, 1);
}

TEST_F(ControlPlane, OneRanksErrorReachesAll) {
  for (const int culprit : everyone) {
    // An error without a message is still an error.
    for (const std::string message : {"broken", ""}) {
      const auto error = outcome_of([&] { ensure(rank != culprit, "{}", message); });
      ASSERT_TRUE(error.has_value());
      const std::string where = fmt::format(" (rank {} on {})", culprit, control.hosts()[culprit]);
      EXPECT_EQ(error->what(), message + (size > 1 ? where : ""));
      EXPECT_FALSE(error->is_usage());
    }
  }
}

TEST_F(ControlPlane, AnErrorOfAllRanksNamesNone) {
  const auto error = outcome_of([] { throw UsageError("wrong flag"); });
  ASSERT_TRUE(error.has_value());
  EXPECT_STREQ(error->what(), "wrong flag");
  EXPECT_TRUE(error->is_usage());
}

TEST_F(ControlPlane, OfDifferentErrorsAllGetTheSame) {
  const auto error = outcome_of([&] { throw Failure("error {}", rank); });
  ASSERT_TRUE(error.has_value());
  EXPECT_TRUE(std::string(error->what()).starts_with("error 0")) << error->what();
}

}  // namespace
}  // namespace shardbench::test
