// What one step left behind, on the host and as whole tensors, however it was sharded.
#pragma once

#include <string>
#include <vector>

#include "kernels/backend.h"
#include "model/parameters.h"
#include "model/trainable.h"

namespace shardbench {

struct Observed {
  std::vector<double> values;  // NaN where no rank holds the element
  std::vector<int> holders;    // the first rank that holds each element; dropped once it has served
  std::string disagreement;    // names two ranks whose copies differ, if any do
};

struct Snapshot {
  Observed loss;
  Observed gradient_norm;
  Observed hidden;
  std::vector<Observed> gradients;  // by parameter
  std::vector<Observed> master_weights;
  std::vector<Observed> working_weights;

  void drop_holders();
};

// One rank's part, to be sent. `working_weights` may be empty.
std::string observe(Compute& compute, const Trainable& trainable,
                    const std::vector<Shard>& working_weights = {});

// Of each tensor in a part, with its place.
std::vector<uint64_t> digests_of(const std::string& part);
// Leaves out the tensors of which another rank has an equal copy, so that replicas need not be sent.
std::string without_copies(const std::string& part, std::vector<uint64_t> digests);

// `parts` come from `ranks`, and are freed as they are read.
Snapshot assemble(const Job& job, const Parameters& parameters, std::vector<std::string> parts,
                  const std::vector<int>& ranks);

}  // namespace shardbench
