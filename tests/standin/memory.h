// Device memory: poisoned, between guard pages, and unreadable except while the device works.
#pragma once

#include <cstddef>

namespace standin {

constexpr std::size_t kDeviceBytes = std::size_t{8} << 30U;

struct Range {
  const void* start = nullptr;
  std::size_t bytes = 0;

  const std::byte* begin() const { return static_cast<const std::byte*>(start); }
  const std::byte* end() const { return begin() + bytes; }
  bool overlaps(const Range& other) const {
    return bytes > 0 && other.bytes > 0 && begin() < other.end() && other.begin() < end();
  }
};

// True if the range is empty or lies within one allocation.
bool on_device(const Range& range);
bool pinned(const Range& range);

// Work opens the memory when it runs. It is closed again before the host gets control back.
void open_device_memory();
void close_device_memory();

}  // namespace standin
