// Proves a recorded step free of races and deadlocks, from what its operations declare.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/operation.h"

namespace shardbench::dry {

enum class Defect { Race, NeverWritten, ReusedTooEarly, EventNeverRecorded, Disagreement, Deadlock };

std::string_view name_of(Defect defect);

struct Site {
  int rank = 0;
  std::string label;
};

struct Finding {
  Defect defect = Defect::Race;
  Site first;
  Site second;
  std::string message;
};

// One rank's trace, from the creation of its runtime on. A view counts with the gaps between its rows,
// except for deciding what has been written.
std::vector<Finding> check_memory(int rank, const Trace& trace);

// Plays all ranks' communication under the strict rule: a rank runs one operation or group at a time, in
// issue order, and nothing is buffered. What finishes so, finishes on any real transport.
class CommunicationChecker {
 public:
  // Keeps only what it needs, so that large worlds fit in memory. Ranks are added from 0 up.
  void add_rank(const Trace& trace);
  std::vector<Finding> check() const;

  struct Part {
    int peer = 0;  // in the world
    int64_t count = 0;
    DType dtype = DType::F32;
  };
  struct Call {
    int label = 0;
    int group = 0;
    CollectiveKind kind = CollectiveKind::AllReduce;
    Reduction reduction = Reduction::Sum;
    Part whole;  // its peer is the root
    std::vector<Part> sends;
    std::vector<Part> receives;
  };

 private:
  class Replay;

  std::vector<std::vector<Call>> ranks_;
  std::vector<std::string> labels_;
  std::map<std::string, int> label_numbers_;
  std::vector<Group> groups_;
  std::map<std::pair<std::string, std::vector<int>>, int> group_numbers_;
};

}  // namespace shardbench::dry
