#pragma once

#include <chrono>
#include <thread>

namespace shardbench {

// The pause in a polling loop. A short wait only yields, which keeps latency low; a longer one sleeps,
// so that it takes no time from the compute it is meant to overlap, or from other ranks on the core.
class Backoff {
 public:
  void pause() const {
    if (elapsed() < kYieldFor) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(elapsed() < kNapFor ? kNap : kSleep);
    }
  }

  std::chrono::steady_clock::duration elapsed() const { return std::chrono::steady_clock::now() - start_; }

 private:
  static constexpr std::chrono::microseconds kYieldFor{200};
  static constexpr std::chrono::milliseconds kNapFor{20};
  static constexpr std::chrono::microseconds kNap{20};
  static constexpr std::chrono::microseconds kSleep{250};

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace shardbench
