#pragma once

#include "bench/session.h"

namespace shardbench {

// On the cluster. All are collective.
void run_verify(Session& session, const JobRequest& request);
void run_step(Session& session, const Job& job, int warmup, int iters);
void run_collectives(Session& session, const SweepRequest& request, int warmup, int iters);
void run_suite(Session& session);

// In one process.
void run_estimate(const Options& options, ResultLog& log);
void run_schedule(const Options& options, ResultLog& log);

}  // namespace shardbench
