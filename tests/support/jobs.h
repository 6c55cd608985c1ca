// Jobs for the tests, written as a user would ask for them.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "model/job.h"

namespace shardbench::test {

// The job of `shardbench verify FLAGS` on `world` ranks, in fp64 unless the flags say otherwise.
Job job_from(int world, const std::string& flags);

struct DrawnJob {
  Job job;
  std::string flags;
};

// A valid layout on at most `most_ranks`, with a small model of awkward sizes.
DrawnJob draw_job(std::mt19937& random, int most_ranks);

// SHARDBENCH_TEST_CASES and SHARDBENCH_TEST_SEED make a property test longer, or different.
int case_count(int usual);
std::mt19937 seeded_random();

}  // namespace shardbench::test
