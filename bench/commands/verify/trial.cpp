#include "bench/commands/verify/trial.h"

#include <algorithm>

#include "bench/harness/checks/count_guard.h"
#include "bench/harness/checks/fingerprinter.h"
#include "bench/results/packing.h"
#include "reference/baseline.h"
#include "reference/formulas.h"

namespace shardbench {
namespace {

// Calls after_step(step, snapshot, choices) for steps 1 to 3.
template <class AfterStep>
void train_baseline(Backend& backend, Progress& progress, const Job& job,
                    const std::vector<ExpertChoices>& pinned, const AfterStep& after_step) {
  Compute compute(backend, baseline_footprint(job, progress).device_bytes, progress);
  reference::Baseline baseline(compute, job);
  const Parameters parameters(job);
  for (int step = 1; step <= kVerifiedSteps; ++step) {
    baseline.load(step, pinned.empty() ? ExpertChoices() : pinned[step - 1]);
    baseline.step();
    std::vector<std::string> parts;
    parts.push_back(observe(compute, baseline));
    Snapshot snapshot = assemble(job, parameters, std::move(parts), {-1});
    snapshot.drop_holders();
    after_step(step, std::move(snapshot), baseline.expert_choices());
  }
}

std::vector<ExpertChoices> share_choices(Control& control, const Job& job, const std::vector<int>& ranks,
                                         const Reference& reference) {
  if (!job.routing.pinned) return std::vector<ExpertChoices>(kVerifiedSteps);
  return unpack<std::vector<ExpertChoices>>(
      control.broadcast("sharing the baseline's routing", pack(reference.choices), ranks));
}

// For the first of `ranks`.
std::vector<std::string> gather_tensors(Control& control, std::string own, const std::vector<int>& ranks) {
  const char* label = "gathering the step's tensors";
  const bool judges = control.rank() == ranks.front();
  const std::string known = control.broadcast(label, judges ? pack(digests_of(own)) : "", ranks);
  if (!judges) own = without_copies(own, unpack<std::vector<uint64_t>>(known));
  return control.gather(label, std::move(own), ranks);
}

}  // namespace

Job in_fp64(Job job) {
  job.dtype = job.grad_dtype = DType::F64;
  job.routing.pinned = false;
  return job;
}

Reference train_reference(Backend& backend, Progress& progress, const Job& job) {
  Reference reference;
  train_baseline(backend, progress, in_fp64(job), {},
                 [&](int /*step*/, Snapshot snapshot, const ExpertChoices& choices) {
                   reference.steps.push_back(std::move(snapshot));
                   reference.choices.push_back(choices);
                 });
  return reference;
}

void try_single_device(Backend& backend, Progress& progress, const Job& job, const Reference& reference,
                       Judge& judge) {
  const Parameters parameters(job);
  train_baseline(backend, progress, job, reference.choices,
                 [&](int step, const Snapshot& snapshot, const ExpertChoices& /*choices*/) {
                   judge.check_single_device(step, compare(parameters, snapshot, reference.steps[step - 1]));
                 });
}

std::optional<TrialResult> try_layout(Control& control, Backend& backend, const Job& job,
                                      const std::vector<int>& ranks, const Reference& reference,
                                      const TrialHooks& hooks) {
  const bool judges = control.rank() == ranks.front();
  Judge judge(job.dtype);
  if (judges && job.dtype != DType::F64) {
    try_single_device(backend, control.progress(), job, reference, judge);
  }
  const std::vector<ExpertChoices> choices = share_choices(control, job, ranks, reference);

  const auto group_rank = static_cast<int>(std::ranges::find(ranks, control.rank()) - ranks.begin());
  const Footprint footprint = trainer_footprint(job, group_rank, control.progress());
  // Nobody starts before the judge is ready: on a GPU, its baseline must not free memory beside NCCL.
  control.broadcast("the baseline", {}, ranks);
  Accountant accountant;
  Fingerprinter fingerprinter(backend);
  CountGuard guard(control, *backend.device, job);
  Compute compute(backend, footprint.device_bytes, control.progress(), footprint.pinned_bytes);
  compute.intercept(accountant);
  compute.intercept(fingerprinter);
  compute.intercept(guard);
  if (hooks.interceptor != nullptr) compute.intercept(*hooks.interceptor);
  Trainer trainer(compute, job, job.layout.mesh(ranks, control.rank()));
  const Parameters parameters(job);

  Trial trial;
  RankAccount account;
  for (int step = 1; step <= kVerifiedSteps; ++step) {
    trainer.load(step, choices[step - 1]);
    accountant.begin_step(compute);
    if (hooks.messages != nullptr) {
      fingerprinter.begin(Fingerprinter::Scope::Messages, compute);
      guard.begin(CountGuard::Mode::Agree);
    }
    trainer.step();
    if (hooks.messages != nullptr) {
      compute.synchronize();
      std::ranges::move(fingerprinter.end(), std::back_inserter(*hooks.messages));
      if (!guard.overflow().empty()) *hooks.overflow = guard.overflow();
    }
    const bool last = step == kVerifiedSteps;
    if (last) account = accountant.account(job, compute, trainer, trainer.routing().read_counts(compute));
    std::vector<std::string> parts = gather_tensors(
        control, observe(compute, trainer, last ? trainer.sync_weights() : std::vector<Shard>()), ranks);
    if (!judges) continue;

    const Snapshot snapshot = assemble(job, parameters, std::move(parts), ranks);
    judge.check_layout(step, compare(parameters, snapshot, reference.steps[step - 1]));
    if (last) judge.check_working_weights(parameters, snapshot);
    if (step > 1) continue;
    const double norm = snapshot.gradient_norm.values.front();
    trial = {.loss = snapshot.loss.values.front(),
             .gradient_norm = norm,
             .clipped = norm > job.adam.max_gradient_norm};
    if (hooks.on_first_step) hooks.on_first_step(snapshot);
  }

  std::vector<RankAccount> accounts;
  for (const std::string& bytes : control.gather("gathering the counts", pack(account), ranks))
    accounts.push_back(unpack<RankAccount>(bytes));
  if (!judges) return std::nullopt;
  const auto [counts, wrong] = reconcile(job, accounts);
  if (!wrong.empty()) judge.fail(wrong);
  trial.counts = counts;
  trial.accuracy = judge.accuracy();
  return TrialResult{trial, judge.failure(), judge.only_past_bounds()};
}

void check_trial_fits(Control& control, Device& device, const Job& job, int group_rank) {
  const char* advice =
      "verify needs the whole model and batch on one device, so reduce them (--layers, --vocab, --seq), or "
      "use step";
  const std::string what = "verifying " + job.model.name;
  // In doubles: the reference's three steps and one of the layout's, and the ranks' parts as they arrive.
  const Layout& layout = job.layout;
  const int64_t tensors = 2 * (kVerifiedSteps + 2) + 3 * layout.data_ranks() / layout.dense_shards() +
                          (layout.zero < 3 ? layout.dense_shards() : 0);
  const int64_t host_bytes = 8 * (tensors * reference::parameter_count(job.model) +
                                  (kVerifiedSteps + 2 + layout.tp) * job.global_tokens() * job.model.hidden);
  check_fits(what, {}, host_bytes, device, 1, advice);
  check_fits(what, trainer_footprint(job, group_rank, control.progress()), host_bytes, device,
             control.local_size(), advice);
  if (group_rank == 0) {
    check_fits(what, baseline_footprint(in_fp64(job), control.progress()), host_bytes, device, 1, advice);
  }
}

}  // namespace shardbench
