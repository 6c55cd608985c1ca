// Norms, whose weights every tensor-parallel rank holds whole.
#pragma once

#include <string>

#include "patterns/tensor_parallel.h"

namespace shardbench {

inline Normed norm_forward(const Pass& pass, const std::string& label, const Affine& norm,
                           const View& input) {
  return normalize(pass.compute, label, pass.job.model, input, pass.weights[norm.weight],
                   pass.weights[norm.bias]);
}

// grad_in = the input's gradient + `grad_residual`, which may be undefined.
inline void norm_backward(const Pass& pass, const std::string& label, const Affine& norm, const Tensor& input,
                          const Tensor& statistics, const Tensor& grad_out, const View& grad_residual,
                          const View& grad_in) {
  pass.compute.run(label + ".backward", NormBackward{pass.job.model.norm(), input, pass.weights[norm.weight],
                                                     statistics, grad_out, grad_residual, grad_in});
  pass.gradient_of(norm.weight, [=, &compute = pass.compute](const Gradient& gradient) {
    compute.run(label + ".weight_grad",
                NormWeightGradient{input, statistics, grad_out, gradient.view, gradient.accumulate});
  });
  add_bias_gradient(pass, label, norm.bias, grad_out);
}

}  // namespace shardbench
