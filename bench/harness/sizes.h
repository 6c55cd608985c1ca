// How large the work is that nobody has sized.
#pragma once

#include "bench/cli/jobs.h"
#include "runtime/arithmetic.h"

namespace shardbench {

struct DefaultSizes {
  Purpose step;
  bool wide_verify_cases;  // large enough for the GPU libraries' own kernels
  int64_t connect_bytes;   // up to which `info` asks for NCCL's algorithms
  double hop_s;            // that a message may take beside its bytes, and still be healthy

  // `collectives`
  int64_t sweep_to_bytes;
  bool batches_in_cache;  // as in a plain loop over one buffer, which is what MPI's benchmarks time
  // A suite's flags for it, under the presets quick, ci and acceptance.
  std::array<const char*, 3> preset_sweeps;

  // `links`
  int64_t link_bytes;
  int link_iters;
  int64_t gemm_side, copy_bytes;
  int launches;  // in each timed run of a device

  // What `step` and `plan` time to predict with.
  int64_t largest_transfer_bytes;
  int64_t background_gemm_side;

  // The exact checks.
  int64_t rehearsal_bytes;         // for the optimizer's copies
  const char* device_check_flags;  // of the step that all devices make alike
  int pace_launches;               // of the GEMM that `links` times, to find stragglers
  int probe_repeats;               // between two ranks, after a failure
  int64_t most_filled_bytes;       // by `burn`. A CPU's memory is also the system's.
  const char* burn_duration;       // in the acceptance preset

  // A transfer that is shorter times the host's scheduler as much as the network.
  double steady_s() const { return 10 * hop_s; }
};

inline constexpr DefaultSizes kGpuSizes{
    .step = Purpose::StepOnGpu,
    .wide_verify_cases = true,
    .connect_bytes = 256 * kMiB,
    .hop_s = 20e-6,
    .sweep_to_bytes = kGiB,
    .batches_in_cache = false,
    .preset_sweeps = {"-e 256M -f 4 -n 10", "-e 1G -f 4 -n 20", "-e 4G -f 2 -n 50"},
    .link_bytes = 256 * kMiB,
    .link_iters = 5,
    .gemm_side = 8192,
    .copy_bytes = 256 * kMiB,
    .launches = 10,
    .largest_transfer_bytes = 256 * kMiB,
    .background_gemm_side = 2048,
    .rehearsal_bytes = 32 * kMiB,
    .device_check_flags =
        "--hidden 1024 --heads 8 --kv-heads 2 --head-dim 128 --ffn 1024 --vocab 2048 "
        "--seq 512 --micro-batch 4",
    .pace_launches = 100,
    .probe_repeats = 256,
    .most_filled_bytes = INT64_MAX,
    .burn_duration = "10m"};

inline constexpr DefaultSizes kCpuSizes{
    .step = Purpose::StepOnCpu,
    .wide_verify_cases = false,
    .connect_bytes = 64 * kKiB,
    .hop_s = 500e-6,
    .sweep_to_bytes = 16 * kMiB,
    .batches_in_cache = true,
    .preset_sweeps = {"-e 1M -f 4 -n 5", "-e 16M -f 4 -n 20", "-e 64M -f 2 -n 50"},
    .link_bytes = 4 * kMiB,
    .link_iters = 3,
    .gemm_side = 384,
    .copy_bytes = 32 * kMiB,
    .launches = 1,
    .largest_transfer_bytes = 16 * kMiB,
    .background_gemm_side = 320,
    .rehearsal_bytes = 256 * kKiB,
    .device_check_flags = "--seq 32",
    .pace_launches = 24,
    .probe_repeats = 32,
    .most_filled_bytes = 256 * kMiB,
    .burn_duration = "10s"};

// What differs between the program and its build against the tests' stand-in for the GPU libraries.
struct Build {
  bool stand_in = false;
  bool simulates_rates = false;  // so that the stand-in's times can be judged as a GPU's are
  std::string sysfs = "/sys";
  DefaultSizes cuda_sizes = kGpuSizes;
};

}  // namespace shardbench
