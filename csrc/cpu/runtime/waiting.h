// How one thread of a team waits for another, and how that one wakes it.
//
// Most waits are shorter than a microsecond, so a thread spins at first. What it should do after that depends on who
// else wants its core:
//
// - If the team has more threads than there are cores, a teammate does. Yielding passes the core to it at once.
// - Otherwise only another process can, and yielding would give that process a whole time slice of milliseconds. So the
//   thread spins for longer, and then sleeps. The scheduler runs a woken thread without much delay.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

namespace fastmc {

// Returns the number of cores that this process could run on when it first asked.
inline int usable_cores() {
  static const int count = [] {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
  }();
  return count;
}

class WaitingRoom {
 public:
  explicit WaitingRoom(int threads) : is_crowded_(threads > usable_cores()) {}

  template <class Condition>
  void wait_until(Condition is_met) {
    if (spin_until(is_met)) return;
    if (is_crowded_) {
      while (!is_met()) sched_yield();
      return;
    }
    const auto deadline = std::chrono::steady_clock::now() + kLongestSpin;
    while (std::chrono::steady_clock::now() < deadline) {
      if (spin_until(is_met)) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    while (!is_met()) woken_.wait_for(lock, kLongestSleep);
    --sleepers_;
  }

  // Call this after making a condition true. To be cheap it has no fence, so it can miss a thread that is just falling
  // asleep. That thread wakes by itself after kLongestSleep.
  void wake() {
    if (sleepers_.load(std::memory_order_relaxed) == 0) return;
    {
      const std::lock_guard lock(mutex_);
    }
    woken_.notify_all();
  }

 private:
  static constexpr std::chrono::microseconds kLongestSpin{200}, kLongestSleep{500};

  template <class Condition>
  static bool spin_until(Condition is_met) {
    for (int spins = 0; spins < 512; ++spins) {
      if (is_met()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    return false;
  }

  const bool is_crowded_;
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable woken_;
};

}  // namespace fastmc
