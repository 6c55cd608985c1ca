// What `verify` runs when it is given no layout.
#pragma once

#include <string>
#include <vector>

#include "bench/options.h"

namespace shardbench {

// Larger worlds are tiled with groups of this size, so that the cost per rank does not grow.
constexpr int kLargestGroup = 8;

struct Case {
  std::string pattern;
  std::string model;  // unless the user names one
  JobRequest request;
  std::vector<DType> dtypes;
  std::string skip_reason;
};

// Every pattern and a spread of mixes for a group of `ranks`, on top of the user's flags. `wide` adds a
// case that is large enough for a GPU's fast paths.
std::vector<Case> default_cases(const JobRequest& user, int ranks, bool wide);

// The groups that run a case, in rounds of disjoint ones. Beyond one group's size, the first round joins
// neighbours and the second ranks that are far apart, so that every device and the network take part.
std::vector<std::vector<std::vector<int>>> tile_world(int world, int group_size);

int largest_divisor(int value, int at_most);

}  // namespace shardbench
