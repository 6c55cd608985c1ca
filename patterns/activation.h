// The MLP's activation over a fused projection, which for SwiGLU holds the gate and then the up half.
#pragma once

#include <string>

#include "patterns/pass.h"

namespace shardbench {

struct GateAndUp {
  View gate;
  View up;

  GateAndUp(const ModelConfig& model, const View& fused) : up(fused) {
    if (!model.gated()) return;
    gate = fused.col_range(0, fused.cols() / 2);
    up = fused.col_range(gate.cols(), gate.cols());
  }
};

// Memory for as many rows as the allocation of `model` could hold, cut to the rows that it has. What a step
// allocates then does not depend on how its tokens were routed.
inline Tensor empty_bounded_like(Compute& compute, const Tensor& model, int64_t cols) {
  return compute.empty(model.dtype(), model.allocation().rows(), cols).row_range(0, model.rows());
}

inline Tensor activation_forward(const Pass& pass, const std::string& label, const Tensor& fused) {
  const GateAndUp in(pass.job.model, fused);
  Tensor out = empty_bounded_like(pass.compute, fused, in.up.cols());
  pass.compute.run(label, ActivationForward{pass.job.model.activation, in.gate, in.up, out});
  return out;
}

inline Tensor activation_backward(const Pass& pass, const std::string& label, const Tensor& fused,
                                  const View& grad_out) {
  Tensor grad_fused = empty_bounded_like(pass.compute, fused, fused.cols());
  const GateAndUp in(pass.job.model, fused);
  const GateAndUp grad(pass.job.model, grad_fused);
  pass.compute.run(label + ".backward", ActivationBackward{pass.job.model.activation, in.gate, in.up,
                                                           grad_out, grad.gate, grad.up});
  return grad_fused;
}

}  // namespace shardbench
