#pragma once

#include <optional>
#include <string>
#include <vector>

#include "kernels/calls.h"

namespace shardbench {

enum class Family { Llama, Mistral, Qwen2, Qwen3, Gpt2, Mixtral, Qwen3Moe };

// Llama 3.1 slows the low RoPE frequencies by `factor`, and blends the middle ones.
struct Llama3Scaling {
  double factor = 8;
  double low_frequency_factor = 1;
  double high_frequency_factor = 4;
  int64_t original_positions = 8192;
};

struct ExpertConfig {
  int64_t count = 0;  // none in a dense model
  int64_t top_k = 0;
  int64_t ffn = 0;
  bool normalize = true;  // the chosen experts' weights sum to 1
  int64_t every_nth_layer = 1;
  std::vector<int64_t> dense_layers;
};

struct ModelConfig {
  std::string name;
  Family family = Family::Llama;
  int64_t layers = 0;
  int64_t hidden = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t ffn = 0;
  int64_t vocab = 0;
  int64_t max_positions = 0;  // a hard limit only where positions are learned

  double norm_epsilon = 1e-6;
  Activation activation = Activation::SwiGlu;
  bool tied_head = false;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;

  double rope_theta = 10000;
  std::optional<Llama3Scaling> rope_scaling;
  // Layers from `first_windowed_layer` on see only this many tokens.
  std::optional<int64_t> sliding_window;
  int64_t first_windowed_layer = 0;

  ExpertConfig experts;

  bool learned_positions() const { return family == Family::Gpt2; }
  NormKind norm() const { return family == Family::Gpt2 ? NormKind::Layer : NormKind::Rms; }
  bool qk_norm() const { return family == Family::Qwen3 || family == Family::Qwen3Moe; }
  bool gated() const { return activation == Activation::SwiGlu; }
  bool has_experts(int64_t layer) const;
  int64_t expert_layers() const;
};

// The `model_type` of a Hugging Face config.
std::string_view name_of(Family family);
std::optional<Family> family_named(std::string_view model_type);
std::vector<std::string_view> family_names();

std::vector<std::string> preset_names();
// A preset's name, a config.json, or a folder that holds one.
ModelConfig load_model(const std::string& name_or_path);

// `source` names the text in errors.
ModelConfig parse_hugging_face_config(const std::string& text, const std::string& source);
// A config.json that makes transformers compute what shardbench does, with every dropout off.
std::string to_hugging_face_config(const ModelConfig& model);

}  // namespace shardbench
