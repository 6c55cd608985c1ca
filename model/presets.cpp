#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <filesystem>

#include "model/config.h"
#include "runtime/error.h"
#include "runtime/text_file.h"

namespace shardbench {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestConfig = kMiB;

struct Sizes {
  int64_t layers, hidden, heads, kv_heads, head_dim, ffn, vocab, max_positions;
};

// No two dimensions are equal, and the vocabulary is prime, so that a mixed-up axis cannot go unseen.
constexpr Sizes kMini{2, 96, 12, 4, 8, 152, 131, 256};

ModelConfig sized(std::string name, Family family, const Sizes& sizes) {
  return {std::move(name), family,         sizes.layers, sizes.hidden, sizes.heads,
          sizes.kv_heads,  sizes.head_dim, sizes.ffn,    sizes.vocab,  sizes.max_positions};
}

ModelConfig llama(std::string name, const Sizes& sizes, double theta,
                  std::optional<Llama3Scaling> scaling = {}) {
  ModelConfig model = sized(std::move(name), Family::Llama, sizes);
  model.norm_epsilon = 1e-5;
  model.rope_theta = theta;
  model.rope_scaling = scaling;
  return model;
}

ModelConfig mistral(std::string name, const Sizes& sizes) {
  ModelConfig model = sized(std::move(name), Family::Mistral, sizes);
  model.norm_epsilon = 1e-5;
  model.sliding_window = 4096;
  return model;
}

ModelConfig qwen(std::string name, Family family, const Sizes& sizes, bool tied = false,
                 ExpertConfig experts = {}) {
  ModelConfig model = sized(std::move(name), family, sizes);
  model.rope_theta = 1e6;
  model.qkv_bias = family == Family::Qwen2;
  model.tied_head = tied;
  model.experts = std::move(experts);
  return model;
}

ModelConfig gpt2(std::string name, const Sizes& sizes) {
  ModelConfig model = sized(std::move(name), Family::Gpt2, sizes);
  model.norm_epsilon = 1e-5;
  model.activation = Activation::GeluTanh;
  model.tied_head = model.qkv_bias = model.output_bias = model.mlp_bias = true;
  return model;
}

ModelConfig mixtral(std::string name, const Sizes& sizes, int64_t experts) {
  ModelConfig model = sized(std::move(name), Family::Mixtral, sizes);
  model.norm_epsilon = 1e-5;
  model.rope_theta = 1e6;
  model.experts = {experts, 2, sizes.ffn};
  return model;
}

std::vector<ModelConfig> presets() {
  return {
      // The short original context puts frequencies in all three of the scaling's bands.
      llama("mini-llama", kMini, 500, Llama3Scaling{8, 1, 4, 64}),
      mistral("mini-mistral", {2, 80, 12, 2, 8, 152, 131, 256}),
      qwen("mini-qwen2", Family::Qwen2, kMini),
      qwen("mini-qwen3", Family::Qwen3, {2, 72, 12, 4, 8, 152, 131, 256}, true),
      gpt2("mini-gpt2", {2, 96, 12, 12, 8, 152, 131, 64}),
      mixtral("mini-mixtral", {2, 96, 12, 4, 8, 40, 131, 256}, 6),
      qwen("mini-qwen3-moe", Family::Qwen3Moe, {2, 72, 12, 4, 8, 152, 131, 256}, false, {6, 3, 20, false}),
      llama("wide", {1, 512, 8, 2, 128, 1408, 4099, 4096}, 1e4),
      llama("tiny", {2, 128, 4, 2, 32, 256, 512, 4096}, 1e4),
      llama("small", {4, 384, 12, 4, 32, 1024, 4096, 4096}, 1e4),
      llama("medium", {8, 2048, 16, 8, 128, 5632, 32000, 8192}, 1e4),
      mixtral("tiny-moe", {2, 128, 4, 2, 32, 64, 512, 4096}, 4),
      mixtral("small-moe", {4, 384, 12, 4, 32, 512, 4096, 4096}, 8),
      mixtral("medium-moe", {8, 2048, 16, 8, 128, 1408, 32000, 8192}, 8),
      gpt2("gpt2", {12, 768, 12, 12, 64, 3072, 50257, 1024}),
      gpt2("gpt3-175b", {96, 12288, 96, 96, 128, 49152, 51200, 2048}),
      llama("llama-2-7b", {32, 4096, 32, 32, 128, 11008, 32000, 4096}, 1e4),
      llama("llama-3.1-8b", {32, 4096, 32, 8, 128, 14336, 128256, 131072}, 5e5, Llama3Scaling{}),
      llama("llama-3.1-70b", {80, 8192, 64, 8, 128, 28672, 128256, 131072}, 5e5, Llama3Scaling{}),
      llama("llama-3.1-405b", {126, 16384, 128, 8, 128, 53248, 128256, 131072}, 5e5, Llama3Scaling{}),
      mistral("mistral-7b", {32, 4096, 32, 8, 128, 14336, 32000, 32768}),
      qwen("qwen2.5-7b", Family::Qwen2, {28, 3584, 28, 4, 128, 18944, 152064, 131072}),
      mixtral("mixtral-8x7b", {32, 4096, 32, 8, 128, 14336, 32000, 32768}, 8),
      qwen("qwen3-30b-a3b", Family::Qwen3Moe, {48, 2048, 32, 4, 128, 6144, 151936, 40960}, false,
           {128, 8, 768}),
  };
}

}  // namespace

std::vector<std::string> preset_names() {
  std::vector<std::string> names;
  for (const ModelConfig& preset : presets()) names.push_back(preset.name);
  return names;
}

ModelConfig load_model(const std::string& name_or_path) {
  std::error_code unreachable;
  fs::path path = name_or_path;
  if (fs::is_directory(path, unreachable)) path /= "config.json";
  if (!fs::exists(path, unreachable)) {
    std::string lower = name_or_path;
    std::transform(lower.begin(), lower.end(), lower.begin(),
                   [](unsigned char c) { return std::tolower(c); });
    for (const ModelConfig& preset : presets()) {
      if (preset.name == lower) return preset;
    }
    throw UsageError("--model {}: there is no file {} and no such preset; the presets are {}", name_or_path,
                     path.string(), fmt::join(preset_names(), ", "));
  }
  const std::string text =
      read_text_file(path, kLargestConfig, "--model takes a model's config.json, not its weights");
  ModelConfig model = parse_hugging_face_config(text, path.string());
  const fs::path folder = fs::absolute(path).lexically_normal().parent_path();
  model.name = (path.filename() == "config.json" ? folder.filename() : path.stem()).string();
  return model;
}

}  // namespace shardbench
