#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/device.h"

namespace shardbench::cuda {

// NCCL on one GPU: opens its communicators and keeps what they have in common.
class Nccl {
 public:
  // Sets NCCL's environment, and so must come before any other NCCL call of the process.
  // `share_gpu` makes NCCL take every rank for a host of its own, so that it accepts them on one GPU.
  Nccl(int world_rank, bool share_gpu);

  std::unique_ptr<Link> connect(const std::vector<int>& ranks);
  // A function that throws if any open communicator has failed.
  std::function<void()> error_poll() const;

  static std::string version();
  std::string launch_order() const;

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace shardbench::cuda
