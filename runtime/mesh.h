#pragma once

#include <string>
#include <vector>

namespace shardbench {

struct Axis {
  std::string name;
  int size = 1;
};

// Ranks arranged as a grid, seen from one of them. The first axis varies fastest.
class Mesh {
 public:
  // `ranks` are world numbers and include `world_rank`.
  Mesh(std::vector<int> ranks, int world_rank, std::vector<Axis> axes);

  int world_rank() const { return ranks_[position_]; }
  const std::vector<int>& ranks() const { return ranks_; }
  int index(const std::string& axis) const;

  // The ranks that differ from this one only along `axes`. The first one named varies fastest.
  std::vector<int> along(const std::vector<std::string>& axes) const;

 private:
  struct Extent {
    int stride;
    int size;
  };
  Extent extent(const std::string& axis) const;

  std::vector<int> ranks_;
  int position_;
  std::vector<Axis> axes_;
};

// Ranks 0 to count - 1.
std::vector<int> first_ranks(int count);

}  // namespace shardbench
