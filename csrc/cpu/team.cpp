#include "cpu/team.h"

#include <sched.h>

#include <atomic>
#include <exception>
#include <new>
#include <utility>

#include "cpu/threads.h"

namespace fastmc {
namespace {

// Spins at first, since most waits are shorter than a microsecond. After that it gives way, in case the thread
// that it waits for needs this core.
template <class Condition>
void wait_until(Condition is_met) {
  constexpr int kSpins = 512;
  for (int spins = 0; !is_met();) {
    if (spins == kSpins) {
      sched_yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

// One helper's mailbox, in a cache line of its own. The task is written only while the state is kIdle.
struct alignas(64) Seat {
  enum State { kIdle, kOffered, kClaimed, kDismissed };

  std::atomic<State> state{kIdle};
  void (*task)(const void*, Share) = nullptr;
  const void* closure = nullptr;
  Share share;
  std::exception_ptr error;

  // Runs the share, unless another thread has claimed it.
  void try_share() noexcept {
    State offered = kOffered;
    if (!state.compare_exchange_strong(offered, kClaimed, std::memory_order_acquire)) return;
    try {
      task(closure, share);
    } catch (...) {
      error = std::current_exception();
    }
    state.store(kIdle, std::memory_order_release);
  }
};

struct Team {
  Seat* seats;
  int size, leader = 0;
  std::atomic<bool> has_leader{false};
};

thread_local Team* led = nullptr;

void help(Seat& seat) {
  while (true) {
    Seat::State state;
    wait_until([&] {
      return (state = seat.state.load(std::memory_order_relaxed)) == Seat::kOffered || state == Seat::kDismissed;
    });
    if (state == Seat::kDismissed) return;
    seat.try_share();
  }
}

// The time for which a thread leads a team, which ends by sending the helpers away.
class Leadership {
 public:
  Leadership(Team& team, int member) : team_(team) {
    team.leader = member;
    led = &team;
  }
  ~Leadership() {
    led = nullptr;
    for (int i = 0; i < team_.size; ++i) team_.seats[i].state.store(Seat::kDismissed, std::memory_order_relaxed);
  }

 private:
  Team& team_;
};

}  // namespace

int team_size() { return led ? led->size : 1; }

void lead_team(int size, void (*job)(const void*), const void* closure) {
  if (size <= 1) return parallel(1, 1, [&](int64_t, Scratch&) { job(closure); });
  Scratch scratch;
  Team team{scratch.take<Seat>(size), size};
  for (int i = 0; i < size; ++i) new (team.seats + i) Seat;
  // The first to come leads. So a helper never waits for a leader that is queued behind it.
  parallel(size, size, [&](int64_t member, Scratch&) {
    if (team.has_leader.exchange(true)) return help(team.seats[member]);
    const Leadership leadership(team, int(member));
    job(closure);
  });
}

void run_shares(int count, void (*task)(const void*, Share), const void* closure) {
  Team& team = *led;
  // Share i goes to seat i, except that a leader from beyond the shares takes the last one.
  const int own = team.leader < count ? team.leader : count - 1;
  for (int i = 0; i < count; ++i) {
    Seat& seat = team.seats[i == own ? team.leader : i];
    seat.task = task;
    seat.closure = closure;
    seat.share = {i, count};
    seat.state.store(Seat::kOffered, std::memory_order_release);
  }
  led = nullptr;  // a share is not divided again
  team.seats[team.leader].try_share();
  for (int i = 0; i < count; ++i) {
    if (team.seats[i].state.load(std::memory_order_relaxed) == Seat::kOffered) team.seats[i].try_share();
  }
  led = &team;
  std::exception_ptr error;
  for (int i = 0; i < count; ++i) {
    Seat& seat = team.seats[i == own ? team.leader : i];
    wait_until([&] { return seat.state.load(std::memory_order_acquire) == Seat::kIdle; });
    if (seat.error) error = std::exchange(seat.error, nullptr);
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace fastmc
