#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <vector>

#include "runtime/communicator.h"
#include "runtime/error.h"
#include "runtime/mesh.h"
#include "tests/backend/elements.h"
#include "tests/backend/machine.h"

namespace shardbench::test {

// A runtime and a communicator of all ranks. Every test holds for up to nine of them.
class Conformance : public testing::Test {
 protected:
  using Sequence = std::function<double(int64_t index)>;

  // Whole numbers, different on each rank, whose sums over nine ranks are exact in every type.
  static Sequence data_of(int source) {
    return [source](int64_t i) { return static_cast<double>((i * (2 * source + 3) + i / 29 + source) % 29); };
  }

  static Sequence sum_of(const std::vector<int>& sources) {
    return [sources](int64_t i) {
      double total = 0;
      for (const int source : sources) total += data_of(source)(i);
      return total;
    };
  }

  // Starts a new runtime, for the few tests that need more memory.
  void reserve(int64_t bytes, int64_t pinned_bytes = 0) {
    compute.reset();
    compute = std::make_unique<Compute>(machine().backend, bytes, control.progress(), pinned_bytes);
    world = Communicator(*compute, {"world", everyone}, rank);
  }

  Tensor empty(DType type, int64_t count) { return compute->empty(type, 1, count); }

  void write(const View& view, const Sequence& values) {
    const int64_t element = size_of(view.dtype());
    std::vector<std::byte> bytes(view.bytes());
    for (int64_t i = 0; i < view.size(); ++i) store(view.dtype(), &bytes[i * element], values(i));
    compute->upload_bytes("write", view, bytes);
  }

  Tensor make(DType type, int64_t count, const Sequence& values) {
    Tensor tensor = empty(type, count);
    write(tensor, values);
    return tensor;
  }

  std::vector<std::byte> bytes_of(const View& view) {
    std::vector<std::byte> bytes(view.bytes());
    compute->download_bytes("read", view, bytes);
    return bytes;
  }

  testing::AssertionResult holds(const View& view, const Sequence& values) {
    const std::vector<std::byte> bytes = bytes_of(view);
    for (int64_t i = 0; i < view.size(); ++i) {
      const double got = load(view.dtype(), &bytes[i * size_of(view.dtype())]);
      if (got == values(i)) continue;
      return testing::AssertionFailure() << fmt::format("element {} of {} {} is {}, not {}", i, view.size(),
                                                        name_of(view.dtype()), got, values(i));
    }
    return testing::AssertionSuccess();
  }

  Control& control = machine().control;
  const int rank = control.rank();
  const int size = control.size();
  const int next = (rank + 1) % size;
  const int previous = (rank + size - 1) % size;
  const std::vector<int> everyone = first_ranks(size);
  std::unique_ptr<Compute> compute =
      std::make_unique<Compute>(machine().backend, 2 * kMiB, control.progress());
  Communicator world{*compute, {"world", everyone}, rank};
};

}  // namespace shardbench::test
