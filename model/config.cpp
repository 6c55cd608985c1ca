#include "model/config.h"

#include <algorithm>
#include <array>

namespace shardbench {
namespace {

// In the order of the enumeration.
constexpr std::array<std::string_view, 7> kFamilyNames{"llama", "mistral", "qwen2",    "qwen3",
                                                       "gpt2",  "mixtral", "qwen3_moe"};

}  // namespace

bool ModelConfig::has_experts(int64_t layer) const {
  const std::vector<int64_t>& dense = experts.dense_layers;
  return experts.count > 0 && (layer + 1) % experts.every_nth_layer == 0 &&
         std::find(dense.begin(), dense.end(), layer) == dense.end();
}

int64_t ModelConfig::expert_layers() const {
  int64_t count = 0;
  for (int64_t layer = 0; layer < layers; ++layer) count += has_experts(layer) ? 1 : 0;
  return count;
}

std::string_view name_of(Family family) { return kFamilyNames.at(static_cast<size_t>(family)); }

std::optional<Family> family_named(std::string_view model_type) {
  const auto* found = std::find(kFamilyNames.begin(), kFamilyNames.end(), model_type);
  if (found == kFamilyNames.end()) return std::nullopt;
  return static_cast<Family>(found - kFamilyNames.begin());
}

std::vector<std::string_view> family_names() { return {kFamilyNames.begin(), kFamilyNames.end()}; }

}  // namespace shardbench
