#include "patterns/pipeline.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace shardbench {
namespace {

// A send is waited for, and its memory freed, once this many actions have run beside it.
constexpr size_t kActionsPerSend = 2;

}  // namespace

std::vector<Pipeline::Hop> Pipeline::hops_of(const Schedule& schedule, const Timeline& timeline) {
  std::map<std::pair<int, int>, int> owners;
  for (int rank = 0; rank < std::ssize(schedule.ranks); ++rank) {
    for (const Action& action : schedule.ranks[rank]) owners[{action.stage, action.microbatch}] = rank;
  }
  std::vector<Hop> hops;
  for (int rank = 0; rank < std::ssize(timeline.ranks); ++rank) {
    for (const TimedAction& timed : timeline.ranks[rank]) {
      const Action& action = timed.action;
      const bool backward = action.kind != ActionKind::Forward;
      const Parcel parcel{action.stage + (backward ? -1 : 1), action.microbatch, backward};
      const auto owner = owners.find({parcel.stage, parcel.microbatch});
      if (action.kind == ActionKind::WeightGradient || owner == owners.end() || owner->second == rank) {
        continue;
      }
      hops.push_back({timed.released, rank, owner->second, parcel});
    }
  }
  std::sort(hops.begin(), hops.end());
  return hops;
}

Pipeline::Pipeline(Compute& compute, const Job& job, const Groups& groups)
    : compute_(compute), rank_(groups.pp_rank), last_stage_(job.layout.stages() - 1) {
  for (const int stage : job.layout.stages_on(rank_)) stages_.emplace(stage, Stage(job, stage));
  const Schedule schedule = make_schedule(job.layout, job.microbatches);
  const Timeline timeline = simulate(schedule);
  std::vector<Hop> hops = hops_of(schedule, timeline);
  std::erase_if(hops, [&](const Hop& hop) { return hop.from != rank_ && hop.to != rank_; });
  connect(hops, groups, job.layout.overlap);

  // A transfer that falls due during an action is posted before it, and so runs beside it.
  auto hop = hops.begin();
  for (const TimedAction& timed : timeline.ranks[rank_]) {
    for (; hop != hops.end() && hop->time < timed.released; ++hop) program_.emplace_back(*hop);
    program_.emplace_back(timed.action);
  }
  program_.insert(program_.end(), hop, hops.end());
}

void Pipeline::connect(const std::vector<Hop>& hops, const Groups& groups, bool overlap) {
  std::set<std::pair<int, int>> directions;  // sorted, so all ranks connect in one order
  for (const Hop& hop : hops) directions.emplace(hop.from, hop.to);
  const std::vector<int>& ranks = groups.members.pp.ranks;
  for (const auto& [from, to] : directions) {
    const Group pair{"pp", {ranks[from], ranks[to]}};
    Communicator& link =
        links_.try_emplace({from, to}, compute_, pair, groups.world_rank, overlap).first->second;
    from == rank_ ? link.connect({1}, {}) : link.connect({}, {0});
  }
}

std::vector<int> Pipeline::visits() const {
  std::vector<int> blocks;
  for (const auto& instruction : program_) {
    const Action* action = std::get_if<Action>(&instruction);
    if (action == nullptr || action->kind == ActionKind::WeightGradient) continue;
    std::ranges::copy(stages_.at(action->stage).blocks(action->kind == ActionKind::Forward),
                      std::back_inserter(blocks));
  }
  return blocks;
}

std::vector<int> Pipeline::finished_microbatches() const {
  std::vector<int> microbatches;
  for (const auto& instruction : program_) {
    const Action* action = std::get_if<Action>(&instruction);
    if (action != nullptr && action->kind == ActionKind::Forward && action->stage == last_stage_) {
      microbatches.push_back(action->microbatch);
    }
  }
  return microbatches;
}

void Pipeline::run(Pass pass) {
  const auto finish_sends = [&](size_t keep) {
    for (; sends_.size() > keep; sends_.pop_front()) {
      for (Pending& send : sends_.front()) send.wait();
    }
  };
  timestamps_.clear();
  take_time();
  sends_.emplace_back();
  for (const auto& instruction : program_) {
    if (const Hop* hop = std::get_if<Hop>(&instruction)) {
      post(*hop, pass.job);
      continue;
    }
    execute(std::get<Action>(instruction), pass);
    sends_.emplace_back();
    finish_sends(kActionsPerSend);
  }
  finish_sends(0);
}

void Pipeline::post(const Hop& hop, const Job& job) {
  const Parcel& parcel = hop.parcel;
  const std::string label = fmt::format("stage{}.microbatch{}.{}", parcel.stage, parcel.microbatch,
                                        parcel.is_gradient ? "gradient" : "activation");
  Communicator& link = links_.at({hop.from, hop.to});
  if (hop.from == rank_) {
    sends_.back().push_back(
        link.exchange(label + ".send", {{1, parcels_.extract(parcel).mapped().tensor}}, {}));
  } else {
    const Tensor tensor =
        compute_.empty(job.dtype, job.local_tokens() / (job.layout.sp ? job.layout.tp : 1), job.model.hidden);
    parcels_[parcel] = {tensor, link.exchange(label + ".receive", {}, {{0, tensor}})};
  }
}

void Pipeline::execute(const Action& action, Pass& pass) {
  const auto [kind, stage, microbatch, joins_next] = action;
  const bool backward = kind != ActionKind::Forward;
  Live& live = live_[{stage, microbatch}];
  peak_live_ = std::max(peak_live_, static_cast<int>(live_.size()));
  pass.microbatch = microbatch;
  pass.postponed = kind == ActionKind::InputGradient ? &live.postponed : nullptr;

  Tensor input;
  if (auto parcel = parcels_.extract({stage, microbatch, backward})) {
    parcel.mapped().pending.wait();
    input = parcel.mapped().tensor;
  }
  take_time();
  Tensor output;
  if (kind == ActionKind::Forward) {
    output = stages_.at(stage).forward(pass, std::move(input), live.state);
  } else if (kind == ActionKind::WeightGradient) {
    for (std::function<void()>& gradient : live.postponed) std::exchange(gradient, nullptr)();
  } else {
    output = stages_.at(stage).backward(pass, std::move(input), live.state);
  }
  take_time();

  if (output.defined()) parcels_[{stage + (backward ? -1 : 1), microbatch, backward}].tensor = output;
  if (kind == ActionKind::Backward || kind == ActionKind::WeightGradient) live_.erase({stage, microbatch});
}

void Pipeline::take_time() {
  if (!links_.empty()) timestamps_.push_back(compute_.compute_stream().stream->timestamp());
}

PipelineTimes Pipeline::times() const {
  if (timestamps_.empty()) return {};
  PipelineTimes times{0, timestamps_.back()->seconds_since(*timestamps_.front())};
  for (size_t i = 1; i < timestamps_.size(); i += 2) {
    times.busy_seconds += timestamps_[i + 1]->seconds_since(*timestamps_[i]);
  }
  return times;
}

}  // namespace shardbench
