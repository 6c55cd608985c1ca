#pragma once

#include <cstdint>
#include <string_view>

namespace shardbench {

enum class DType { F64, F32, BF16, I64, I32, U8 };

constexpr std::int64_t size_of(DType type) {
  switch (type) {
    case DType::F64:
    case DType::I64:
      return 8;
    case DType::F32:
    case DType::I32:
      return 4;
    case DType::BF16:
      return 2;
    case DType::U8:
      break;
  }
  return 1;
}

constexpr std::string_view name_of(DType type) {
  switch (type) {
    case DType::F64:
      return "fp64";
    case DType::F32:
      return "fp32";
    case DType::BF16:
      return "bf16";
    case DType::I64:
      return "int64";
    case DType::I32:
      return "int32";
    case DType::U8:
      break;
  }
  return "uint8";
}

constexpr bool is_float(DType type) {
  return type == DType::F64 || type == DType::F32 || type == DType::BF16;
}

// The type of sums, statistics and master weights for data of this type.
constexpr DType accumulator_of(DType type) { return type == DType::F64 ? DType::F64 : DType::F32; }

}  // namespace shardbench
