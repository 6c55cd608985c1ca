// Single elements of any type, as doubles.
#pragma once

#include <cstddef>
#include <cstring>

#include "runtime/bfloat16.h"
#include "runtime/dtype.h"

namespace shardbench::test {

// Calls body(Stored(), Via()): conversions to and from double pass through the second type.
template <class Body>
auto with_element(DType type, const Body& body) {
  if (type == DType::F64) return body(double(), double());
  if (type == DType::F32) return body(float(), float());
  if (type == DType::BF16) return body(Bfloat16(), float());
  if (type == DType::I64) return body(std::int64_t(), double());
  if (type == DType::I32) return body(std::int32_t(), double());
  return body(std::uint8_t(), double());
}

inline void store(DType type, std::byte* at, double value) {
  with_element(type, [&]<class Stored, class Via>(Stored stored, Via /*via*/) {
    stored = Stored(Via(value));
    std::memcpy(at, &stored, sizeof(stored));
  });
}

inline double load(DType type, const std::byte* at) {
  return with_element(type, [&]<class Stored, class Via>(Stored stored, Via /*via*/) -> double {
    std::memcpy(static_cast<void*>(&stored), at, sizeof(stored));
    return Via(stored);
  });
}

}  // namespace shardbench::test
