#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "model/job.h"

namespace shardbench {

// One of the model's tensors, whole. Matrices are outputs x inputs, and vectors are one row.
struct Parameter {
  std::string name;
  RandomMatrix initial;
  bool is_vector = false;

  int64_t rows() const { return initial.rows; }
  int64_t cols() const { return initial.cols; }
  int64_t size() const { return rows() * cols(); }
};

// All of a model's tensors, in the order of the forward pass. Every family uses Llama's Hugging Face names.
// The initial values keep activations near 1: at the usual scale of 0.02, real bugs hide under rounding.
class Parameters {
 public:
  explicit Parameters(const Job& job);

  const std::vector<Parameter>& all() const { return parameters_; }
  const Parameter& operator[](int index) const { return parameters_[index]; }
  std::optional<int> find(const std::string& name) const;
  int index_of(const std::string& name) const { return indices_.at(name); }

 private:
  void add(const std::string& name, const RandomMatrix& shape, bool is_vector = false);
  void add_linear(const std::string& module, int64_t outputs, int64_t inputs, bool bias, double gain = 1);
  void add_norm(const std::string& module, int64_t width, bool bias, double gain = 1);
  void add_layer(const Job& job, int64_t layer);

  uint64_t seed_;
  std::vector<Parameter> parameters_;
  std::unordered_map<std::string, int> indices_;
};

// "model.layers.3."
std::string layer_prefix(int64_t layer);

}  // namespace shardbench
