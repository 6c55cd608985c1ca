#include "bench/commands.h"
#include "bench/verify/cases.h"
#include "runtime/error.h"

namespace shardbench {
namespace {

struct Preset {
  int64_t largest_on_cpu;
  int64_t largest_on_gpu;
  int64_t size_factor;
  int collective_iters;
  int step_warmup;
  int step_iters;
};

Preset preset_named(const std::string& name) {
  if (name == "quick") return {4 * kMiB, 256 * kMiB, 4, 10, 1, 3};
  if (name == "ci") return {16 * kMiB, kGiB, 4, 20, 2, 5};
  return {64 * kMiB, 4 * kGiB, 2, 50, 5, 20};
}

// Each pattern over the largest group that divides the world, with data parallelism over the rest.
std::vector<JobRequest> step_requests(int world) {
  std::vector<Layout> layouts{{}};
  if (world > 1) layouts.insert(layouts.end(), {{.zero = 1}, {.zero = 3}});
  if (const int degree = largest_divisor(world, kLargestGroup); degree > 1) {
    layouts.insert(layouts.end(),
                   {{.tp = degree, .sp = true}, {.ring = degree}, {.ep = degree}, {.pp = degree}});
  }
  std::vector<JobRequest> requests;
  std::ranges::transform(layouts, std::back_inserter(requests),
                         [](const Layout& layout) { return JobRequest{.layout = layout}; });
  return requests;
}

}  // namespace

void run_suite(Session& session) {
  const Options& options = session.options();
  const Preset preset = preset_named(options.preset);
  run_verify(session, {});
  run_collectives(session,
                  {.max_bytes = session.on_real_gpu() ? preset.largest_on_gpu : preset.largest_on_cpu,
                   .step_factor = preset.size_factor},
                  options.warmup.value_or(2), options.iters.value_or(preset.collective_iters));
  for (const JobRequest& request : step_requests(session.control().size())) {
    const Job job = make_job(request, session.control().size(), session.step_purpose());
    run_step(session, job, options.warmup.value_or(preset.step_warmup),
             options.iters.value_or(preset.step_iters));
  }
}

}  // namespace shardbench
