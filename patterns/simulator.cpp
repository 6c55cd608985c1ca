#include "patterns/simulator.h"

#include <algorithm>
#include <limits>
#include <span>

#include "runtime/error.h"

namespace shardbench {
namespace {

constexpr double kNever = std::numeric_limits<double>::infinity();

double duration(ActionKind kind, const StageCosts& costs) {
  if (kind == ActionKind::Forward) return costs.forward;
  return (kind == ActionKind::WeightGradient ? 0 : costs.input_gradient) +
         (kind == ActionKind::InputGradient ? 0 : costs.weight_gradient);
}

// When each stage's output and input gradient become available.
class Results {
 public:
  explicit Results(const Schedule& schedule)
      : stages_(schedule.stages), outputs_(stages_ * schedule.microbatches, kNever), gradients_(outputs_) {}

  double input_of(const Action& action) const {
    const int here = action.microbatch * stages_ + action.stage;
    if (action.kind == ActionKind::Forward) return action.stage == 0 ? 0 : outputs_[here - 1];
    if (action.kind == ActionKind::WeightGradient) return gradients_[here];
    return action.stage == stages_ - 1 ? outputs_[here] : gradients_[here + 1];
  }

  void release(const Action& action, double time) {
    if (action.kind == ActionKind::WeightGradient) return;
    (action.kind == ActionKind::Forward ? outputs_ : gradients_)[action.microbatch * stages_ + action.stage] =
        time;
  }

 private:
  int stages_;
  std::vector<double> outputs_;
  std::vector<double> gradients_;
};

// Runs the rank's next action or pair if its inputs exist.
bool advance(std::span<const Action> actions, std::vector<TimedAction>& done, Results& results,
             const StageCosts& costs) {
  if (done.size() == actions.size()) return false;
  const std::span<const Action> next = actions.subspan(done.size(), actions[done.size()].joins_next ? 2 : 1);
  double time = done.empty() ? 0 : done.back().end;
  for (const Action& action : next) time = std::max(time, results.input_of(action));
  if (time == kNever) return false;
  for (const Action& action : next) {
    done.push_back({action, time, time + duration(action.kind, costs)});
    time = done.back().end;
  }
  for (TimedAction& timed : std::span(done).last(next.size())) {
    timed.released = time;
    results.release(timed.action, time);
  }
  return true;
}

int peak_live(const std::vector<Action>& actions) {
  int live = 0;
  int peak = 0;
  for (const Action& action : actions) {
    if (action.kind == ActionKind::Forward) peak = std::max(peak, ++live);
    if (action.kind == ActionKind::Backward || action.kind == ActionKind::WeightGradient) --live;
  }
  return peak;
}

}  // namespace

Timeline simulate(const Schedule& schedule, const StageCosts& costs) {
  Timeline timeline{std::vector<std::vector<TimedAction>>(schedule.ranks.size())};
  Results results(schedule);
  for (bool moved = true; std::exchange(moved, false);) {
    for (size_t rank = 0; rank < schedule.ranks.size(); ++rank) {
      while (advance(schedule.ranks[rank], timeline.ranks[rank], results, costs)) moved = true;
    }
  }

  double busy = 0;
  for (size_t rank = 0; rank < schedule.ranks.size(); ++rank) {
    const std::vector<TimedAction>& done = timeline.ranks[rank];
    ensure(done.size() == schedule.ranks[rank].size(), "the schedule deadlocks at action {} of rank {}",
           done.size(), rank);
    for (const TimedAction& timed : done) busy += duration(timed.action.kind, costs);
    timeline.makespan = std::max(timeline.makespan, done.back().end);
    timeline.peak_live.push_back(peak_live(schedule.ranks[rank]));
  }
  const double total = timeline.makespan * static_cast<double>(schedule.ranks.size());
  timeline.bubble_fraction = std::max(0.0, 1 - busy / total);
  return timeline;
}

}  // namespace shardbench
