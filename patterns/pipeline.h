// The one executor of all schedules. Gradient accumulation is the pipeline of one stage.
//
// Sends are not buffered, so two neighbours that both send first would wait for each other for ever. To
// rule that out, the schedule is simulated, all transfers are sorted by the time their data is ready, and
// every rank issues its part of that one order. The earliest unfinished transfer can then always proceed.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <variant>
#include <vector>

#include "patterns/simulator.h"
#include "patterns/stage.h"

namespace shardbench {

struct PipelineTimes {
  double busy_seconds = 0;
  double span_seconds = 0;  // from the step's start to the end of this rank's last action
};

class Pipeline {
 public:
  // Collective over the pipeline's ranks.
  Pipeline(Compute& compute, const Job& job, const Groups& groups);

  // The blocks whose weights a step needs, in order.
  std::vector<int> visits() const;
  // The microbatches whose last stage runs here.
  std::vector<int> finished_microbatches() const;

  void run(Pass pass);

  // The most (stage, microbatch) pairs that held activations at once.
  int peak_live() const { return peak_live_; }
  // Of the last step, which must have finished. Zero without a pipeline.
  PipelineTimes times() const;

 private:
  // An activation or gradient, named by the action that takes it as its input.
  struct Parcel {
    int stage;
    int microbatch;
    bool is_gradient;
    auto operator<=>(const Parcel&) const = default;  // NOLINT(*-use-nullptr)
  };
  struct Hop {
    double time;
    int from;
    int to;
    Parcel parcel;
    auto operator<=>(const Hop&) const = default;  // NOLINT(*-use-nullptr)
  };
  struct Delivery {
    Tensor tensor;
    Pending pending;
  };
  struct Live {
    StageState state;
    Postponed postponed;
  };

  static std::vector<Hop> hops_of(const Schedule& schedule, const Timeline& timeline);
  void connect(const std::vector<Hop>& hops, const Groups& groups, bool overlap);
  void post(const Hop& hop, const Job& job);
  void execute(const Action& action, Pass& pass);
  void take_time();

  Compute& compute_;
  int rank_;
  int last_stage_;
  std::map<int, Stage> stages_;
  std::vector<std::variant<Hop, Action>> program_;
  // One per neighbour and direction, because a communicator is a single queue.
  std::map<std::pair<int, int>, Communicator> links_;

  std::map<Parcel, Delivery> parcels_;
  std::deque<std::vector<Pending>> sends_;  // by the action that they were posted before
  std::map<std::pair<int, int>, Live> live_;
  int peak_live_ = 0;
  std::vector<std::shared_ptr<Event>> timestamps_;  // the step's start, then each action's start and end
};

}  // namespace shardbench
