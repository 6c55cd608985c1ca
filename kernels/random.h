// Random numbers as functions of (key, index), so that any rank can make any part of a tensor.
#pragma once

#include <string_view>

#include "kernels/calls.h"
#include "kernels/matrix.h"

namespace shardbench {

// SplitMix64's output number `index` from the state `key`.
SHARDBENCH_HOST_DEVICE inline uint64_t random_bits(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31U);
}

// In [0, 1), with 24 bits.
SHARDBENCH_HOST_DEVICE inline float random_unit(uint64_t key, uint64_t index) {
  return static_cast<float>(static_cast<int32_t>(random_bits(key, index) >> 40U)) / 16777216.0F;
}

// The product is exact in double, so a fused multiply-add cannot make a GPU differ from the host.
SHARDBENCH_HOST_DEVICE inline float random_element(const RandomMatrix& matrix, int64_t row, int64_t col) {
  if (row >= matrix.rows || col >= matrix.cols) return 0;
  const double unit = 2.0 * random_unit(matrix.key, row * matrix.cols + col) - 1.0;
  return static_cast<float>(matrix.center + matrix.half_width * unit);
}

inline uint64_t random_key(uint64_t seed, std::string_view name) {
  uint64_t key = random_bits(seed, 0);
  for (const char letter : name) key = random_bits(key, static_cast<unsigned char>(letter));
  return key;
}

}  // namespace shardbench
