#pragma once

#include <bit>
#include <cstdint>

namespace shardbench {

// The upper half of a float. Storage only: arithmetic happens in float.
class Bfloat16 {
 public:
  Bfloat16() = default;
  explicit Bfloat16(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
    const std::uint32_t nearest_even = bits + 0x7fffU + ((bits >> 16U) & 1U);
    bits_ = static_cast<std::uint16_t>((is_nan ? bits | 0x400000U : nearest_even) >> 16U);
  }

  explicit operator float() const { return std::bit_cast<float>(static_cast<std::uint32_t>(bits_) << 16U); }

 private:
  std::uint16_t bits_ = 0;
};

}  // namespace shardbench
