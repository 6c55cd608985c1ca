#pragma once

#include <optional>
#include <string>

#include "bench/jobs.h"
#include "bench/results.h"
#include "kernels/backend.h"
#include "runtime/control.h"

namespace shardbench {

// What differs between the program and its build against the tests' stand-in for the GPU libraries.
struct Build {
  bool stand_in = false;
};

// One rank's part in a command that runs on the cluster.
class Session {
 public:
  Session(const Options& options, Build build);

  // Collective: opens the result files, checks the cluster against what was expected, and takes a device.
  void start();
  // Collective: writes the verdict, and returns the exit code on every rank.
  ExitCode conclude();

  const Options& options() const { return options_; }
  Control& control() { return control_; }
  Backend& backend() { return backend_; }
  bool leads() const { return control_.rank() == 0; }
  bool on_cuda() const { return on_cuda_; }
  // False on the stand-in, which can take only small cases.
  bool on_real_gpu() const { return on_cuda_ && !build_.stand_in; }
  Purpose step_purpose() const { return on_real_gpu() ? Purpose::StepOnGpu : Purpose::StepOnCpu; }

  // Null except on rank 0.
  ResultLog* log() { return log_ ? &*log_ : nullptr; }
  // Only rank 0's result counts.
  void add(Json result);

  // Collective, between cases. Connecting is slow, but each NCCL communicator holds GPU memory, so they are
  // kept only while no rank has more than `most`.
  void limit_open_links(size_t most);
  // Collective. Rank 0 gets everybody's.
  std::vector<Json> gather(const std::string& label, const Json& own);
  // The command that runs a job again.
  std::string command_for(const std::string& command, const Job& job) const;

 private:
  void check_expectations() const;
  bool choose_cuda();
  void describe_devices();

  Options options_;
  Build build_;
  Control control_;
  std::optional<ResultLog> log_;
  Backend backend_;
  bool on_cuda_ = false;
};

}  // namespace shardbench
