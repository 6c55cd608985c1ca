#include "runtime/dry/device.h"

#include <cstring>

namespace shardbench::dry {
namespace {

class ReachedEvent : public Event {
 public:
  bool wait_for(std::chrono::microseconds /*limit*/) override { return true; }
};

class DryStream : public Stream {
 public:
  std::shared_ptr<Event> record() override { return reached_; }
  void wait(const std::shared_ptr<Event>& /*event*/) override {}
  void upload(const View& /*to*/, const std::byte* /*from*/) override {}
  void download(std::byte* to, const View& from) override { std::memset(to, 0, from.bytes()); }
  void copy(const View& /*to*/, const View& /*from*/) override {}
  void fill_bytes(const View& /*to*/, std::byte /*value*/) override {}

 private:
  std::shared_ptr<Event> reached_ = std::make_shared<ReachedEvent>();
};

class DryLink : public Link {
 public:
  Stream& stream() override { return stream_; }
  void enqueue(const Collective& /*collective*/) override {}
  void close() override {}

 private:
  DryStream stream_;
};

}  // namespace

DryDevice::DryDevice() : staging_(64 * kKiB), compute_(std::make_unique<DryStream>()) {}

std::unique_ptr<Link> DryDevice::connect(const std::vector<int>& /*ranks*/) {
  return std::make_unique<DryLink>();
}

}  // namespace shardbench::dry
