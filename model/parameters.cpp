#include "model/parameters.h"

#include <cmath>

#include "kernels/random.h"

namespace shardbench {
namespace {

constexpr float kNormSpread = 0.3F;
constexpr float kBiasSpread = 0.2F;

// The half-width at which a uniform value has a variance of 1 / inputs.
float unit_gain_width(int64_t inputs) {
  return static_cast<float>(std::sqrt(3.0 / static_cast<double>(inputs)));
}

}  // namespace

std::string layer_prefix(int64_t layer) { return "model.layers." + std::to_string(layer) + "."; }

Parameters::Parameters(const Job& job) : seed_(job.seed) {
  const ModelConfig& model = job.model;
  // A tied table is also the head's matrix, and must be small enough to keep the logits near 1.
  const float table_width = unit_gain_width(model.tied_head ? model.hidden : 1);
  add("model.embed_tokens.weight", {.rows = model.vocab, .cols = model.hidden, .half_width = table_width});
  if (model.learned_positions()) {
    add("model.embed_positions.weight",
        {.rows = model.max_positions, .cols = model.hidden, .half_width = unit_gain_width(2)});
  }
  for (int64_t layer = 0; layer < model.layers; ++layer) add_layer(job, layer);
  add_norm("model.norm", model.hidden, model.norm() == NormKind::Layer);
  if (!model.tied_head) add_linear("lm_head", model.vocab, model.hidden, false);
}

void Parameters::add_layer(const Job& job, int64_t layer) {
  const ModelConfig& model = job.model;
  const std::string prefix = layer_prefix(layer);
  const bool norm_bias = model.norm() == NormKind::Layer;
  const int64_t q_width = model.heads * model.head_dim;
  const int64_t kv_width = model.kv_heads * model.head_dim;
  const auto add_mlp = [&](const std::string& mlp, int64_t ffn) {
    if (model.gated()) add_linear(mlp + "gate_proj", ffn, model.hidden, model.mlp_bias);
    add_linear(mlp + "up_proj", ffn, model.hidden, model.mlp_bias);
    add_linear(mlp + "down_proj", model.hidden, ffn, model.mlp_bias);
  };

  add_norm(prefix + "input_layernorm", model.hidden, norm_bias);
  add_linear(prefix + "self_attn.q_proj", q_width, model.hidden, model.qkv_bias, job.attention_gain);
  add_linear(prefix + "self_attn.k_proj", kv_width, model.hidden, model.qkv_bias);
  add_linear(prefix + "self_attn.v_proj", kv_width, model.hidden, model.qkv_bias);
  if (model.qk_norm()) {
    add_norm(prefix + "self_attn.q_norm", model.head_dim, false, job.attention_gain);
    add_norm(prefix + "self_attn.k_norm", model.head_dim, false);
  }
  add_linear(prefix + "self_attn.o_proj", model.hidden, q_width, model.output_bias);
  add_norm(prefix + "post_attention_layernorm", model.hidden, norm_bias);
  if (!model.has_experts(layer)) return add_mlp(prefix + "mlp.", model.ffn);
  add_linear(prefix + "mlp.gate", model.experts.count, model.hidden, false);
  for (int64_t expert = 0; expert < model.experts.count; ++expert) {
    add_mlp(prefix + "mlp.experts." + std::to_string(expert) + ".", model.experts.ffn);
  }
}

void Parameters::add(const std::string& name, const RandomMatrix& shape, bool is_vector) {
  indices_[name] = static_cast<int>(parameters_.size());
  parameters_.push_back({name, shape, is_vector});
  parameters_.back().initial.key = random_key(seed_, name);
}

void Parameters::add_linear(const std::string& module, int64_t outputs, int64_t inputs, bool bias,
                            double gain) {
  add(module + ".weight",
      {.rows = outputs, .cols = inputs, .half_width = static_cast<float>(gain) * unit_gain_width(inputs)});
  if (bias) add(module + ".bias", {.rows = 1, .cols = outputs, .half_width = kBiasSpread}, true);
}

void Parameters::add_norm(const std::string& module, int64_t width, bool bias, double gain) {
  const auto center = static_cast<float>(gain);
  add(module + ".weight", {.rows = 1, .cols = width, .center = center, .half_width = center * kNormSpread},
      true);
  if (bias) add(module + ".bias", {.rows = 1, .cols = width, .half_width = kBiasSpread}, true);
}

std::optional<int> Parameters::find(const std::string& name) const {
  const auto found = indices_.find(name);
  return found == indices_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace shardbench
