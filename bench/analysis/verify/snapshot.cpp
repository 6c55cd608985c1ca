#include "bench/analysis/verify/snapshot.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

namespace shardbench {
namespace {

enum class Content : int64_t { Loss, GradientNorm, Hidden, Gradient, MasterWeight, WorkingWeight };

// Followed by `count` values. Widening is exact, so equal doubles were equal bits.
struct Header {
  Content content;
  int64_t parameter;
  Region region;
  int64_t first;
  int64_t count;
  int64_t width = sizeof(double);  // or a float's, if that loses no bit
};

void append(std::string& bytes, Header header, const double* values) {
  const std::span wide(values, header.count);
  std::vector<float> narrow(wide.size());
  std::ranges::transform(wide, narrow.begin(), [](double value) { return static_cast<float>(value); });
  const auto bits = [](double value) { return std::bit_cast<uint64_t>(value); };
  const bool fits = std::ranges::equal(wide, narrow, {}, bits, bits);
  if (fits) header.width = sizeof(float);
  bytes.append(reinterpret_cast<const char*>(&header), sizeof(header));
  bytes.append(fits ? reinterpret_cast<const char*>(narrow.data()) : reinterpret_cast<const char*>(values),
               header.count * header.width);
}

template <class T>
double value_at(const char* data, int64_t index) {
  T value = 0;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

// Calls visit(header, bytes) for each tensor. The bytes begin with the header.
template <class Visit>
void for_each_tensor(std::string_view part, const Visit& visit) {
  while (!part.empty()) {
    Header header{};
    std::memcpy(&header, part.data(), sizeof(header));
    const size_t size = sizeof(header) + header.count * header.width;
    visit(header, part.substr(0, size));
    part.remove_prefix(size);
  }
}

void place(const Header& header, const char* data, int rank, int64_t rows, int64_t cols, Observed& into) {
  if (into.values.empty()) {
    into.values.assign(rows * cols, std::numeric_limits<double>::quiet_NaN());
    into.holders.assign(rows * cols, -1);
  }
  const Region& region = header.region;
  for (int64_t i = 0; i < header.count; ++i) {
    const int64_t row = region.first_row + (header.first + i) / region.cols;
    const int64_t col = region.first_col + (header.first + i) % region.cols;
    if (row >= rows || col >= cols) continue;  // padding
    const double value = header.width == sizeof(float) ? value_at<float>(data, i) : value_at<double>(data, i);
    double& known = into.values[row * cols + col];
    int& holder = into.holders[row * cols + col];
    if (holder < 0) {
      known = value;
      holder = rank;
    } else if (std::bit_cast<uint64_t>(known) != std::bit_cast<uint64_t>(value) &&
               into.disagreement.empty()) {
      into.disagreement = fmt::format("element {} is {} on rank {} and {} on rank {}", row * cols + col,
                                      known, holder, value, rank);
    }
  }
}

}  // namespace

void Snapshot::drop_holders() {
  for (std::vector<Observed>* tensors : {&gradients, &master_weights, &working_weights}) {
    for (Observed& tensor : *tensors) tensor.holders = std::vector<int>();
  }
}

std::string observe(Compute& compute, const Trainable& trainable, const std::vector<Shard>& working_weights) {
  std::string bytes;
  const double loss = compute.read("verify.loss", trainable.loss()).front();
  const double norm = std::sqrt(compute.read("verify.norm", trainable.squared_gradient_norm()).front());
  append(bytes, {Content::Loss, 0, {0, 0, 1, 1}, 0, 1}, &loss);
  append(bytes, {Content::GradientNorm, 0, {0, 0, 1, 1}, 0, 1}, &norm);
  for (const auto& [tokens, data] : trainable.hidden()) {
    const std::vector<double> values = compute.read("verify.hidden", data);
    for (size_t row = 0; row < tokens.size(); ++row) {
      append(bytes, {Content::Hidden, 0, {tokens[row], 0, 1, data.cols()}, 0, data.cols()},
             &values[row * data.cols()]);
    }
  }
  const auto add_shards = [&](Content content, const std::vector<Shard>& shards) {
    for (const auto& [parameter, region, first, data] : shards) {
      append(bytes, {content, parameter, region, first, data.size()},
             compute.read("verify.parameters", data).data());
    }
  };
  add_shards(Content::Gradient, trainable.gradients());
  add_shards(Content::MasterWeight, trainable.master_weights());
  add_shards(Content::WorkingWeight, working_weights);
  return bytes;
}

std::vector<uint64_t> digests_of(const std::string& part) {
  std::vector<uint64_t> digests;
  for_each_tensor(part, [&](const Header& /*header*/, std::string_view bytes) {
    digests.push_back(std::hash<std::string_view>()(bytes));
  });
  return digests;
}

std::string without_copies(const std::string& part, std::vector<uint64_t> digests) {
  std::ranges::sort(digests);
  std::string rest;
  for_each_tensor(part, [&](const Header& /*header*/, std::string_view bytes) {
    if (!std::ranges::binary_search(digests, std::hash<std::string_view>()(bytes))) rest += bytes;
  });
  return rest;
}

Snapshot assemble(const Job& job, const Parameters& parameters, std::vector<std::string> parts,
                  const std::vector<int>& ranks) {
  Snapshot snapshot;
  const size_t count = parameters.all().size();
  snapshot.gradients.resize(count);
  snapshot.master_weights.resize(count);
  for (size_t index = 0; index < parts.size(); ++index) {
    const std::string part = std::move(parts[index]);
    for_each_tensor(part, [&](const Header& header, std::string_view bytes) {
      const char* data = bytes.substr(sizeof(header)).data();
      const Content content = header.content;
      if (content == Content::Loss || content == Content::GradientNorm) {
        place(header, data, ranks[index], 1, 1,
              content == Content::Loss ? snapshot.loss : snapshot.gradient_norm);
      } else if (content == Content::Hidden) {
        place(header, data, ranks[index], job.global_tokens(), job.model.hidden, snapshot.hidden);
      } else {
        std::vector<Observed>& tensors = content == Content::Gradient       ? snapshot.gradients
                                         : content == Content::MasterWeight ? snapshot.master_weights
                                                                            : snapshot.working_weights;
        tensors.resize(count);
        const Parameter& parameter = parameters[static_cast<int>(header.parameter)];
        place(header, data, ranks[index], parameter.rows(), parameter.cols(), tensors[header.parameter]);
      }
    });
  }
  return snapshot;
}

}  // namespace shardbench
