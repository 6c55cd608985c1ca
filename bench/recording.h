// Steps issued to the dry backend: what they would take, and whether they are sound.
#pragma once

#include <vector>

#include "bench/accounting.h"
#include "runtime/dry/checker.h"

namespace shardbench {

struct Footprint {
  int64_t device_bytes = 0;
  int64_t pinned_bytes = 0;
};

// What to reserve for a rank's trainer, or for the baseline. Allocation does not depend on the data or the
// backend, so this is exact.
Footprint trainer_footprint(const Job& job, int rank, Progress& progress);
Footprint baseline_footprint(const Job& job, Progress& progress);

// Throws a UsageError that says what is needed and what there is. `host_bytes` is needed besides.
void check_fits(
    const std::string& what, const Footprint& footprint, int64_t host_bytes, Device& device,
    int ranks_on_host,
    const char* advice =
        "use a smaller model or batch (--layers, --seq, --micro-batch), or a layout that shards more");
// The same from the formulas alone, which refuses a hopeless job before the time is spent to record it.
void check_state_fits(const Job& job, int rank, Device& device, int ranks_on_host);

struct Recording {
  Trace trace;  // the set-up and two steps, so that what one step leaves to the next is in it too
  RankAccount account;
};

// Experts' counts come from the routing model.
Recording record_steps(const Job& job, int rank, bool keep_trace = true);

struct CheckedStep {
  std::vector<dry::Finding> findings;
  std::vector<RankAccount> accounts;
  int64_t operations = 0;
};

CheckedStep check_step(const Job& job);

}  // namespace shardbench
