#pragma once

#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

namespace shardbench {

// Members that are joined by links, directly or through others.
class DisjointSets {
 public:
  explicit DisjointSets(size_t members) : parent_(members), size_(members, 1), joined_at_(members, kRoot) {
    std::iota(parent_.begin(), parent_.end(), 0);
  }

  // The same for all members of a group.
  int name_of(int member) const {
    while (parent_[member] != member) member = parent_[member];
    return member;
  }
  int size_of(int member) const { return size_[name_of(member)]; }

  void join(int a, int b, double speed = 0) {
    a = name_of(a);
    b = name_of(b);
    if (a == b) return;
    if (size_[a] < size_[b]) std::swap(a, b);
    parent_[b] = a;
    size_[a] += size_[b];
    joined_at_[b] = speed;
  }

  // The slowest link of the best chain between two members, or 0. The fastest must have been joined first.
  double bottleneck(int a, int b) const {
    double speed = INFINITY;
    while (a != b) {
      if (joined_at_[a] < joined_at_[b]) std::swap(a, b);
      if (parent_[a] == a) return 0;
      speed = joined_at_[a];
      a = parent_[a];
    }
    return speed;
  }

 private:
  static constexpr double kRoot = -1;

  std::vector<int> parent_, size_;
  std::vector<double> joined_at_;
};

}  // namespace shardbench
