#include "cpu/runtime/team.h"

#include <atomic>
#include <exception>
#include <new>
#include <utility>

#include "cpu/runtime/threads.h"
#include "cpu/runtime/waiting.h"

namespace fastmc {
namespace {

// Passes shares from the leader to one thread, and has a cache line to itself. The leader writes the task only in the
// state kIdle, and then sets kOffered. Whichever thread changes that to kClaimed runs the task and restores kIdle.
struct alignas(64) Mailbox {
  enum State { kIdle, kOffered, kClaimed, kDismissed };

  std::atomic<State> state{kIdle};
  void (*task)(const void*, Share) = nullptr;
  const void* closure = nullptr;
  Share share;
  std::exception_ptr error;

  // Runs the share, unless another thread has claimed it.
  void try_run() noexcept {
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
  Mailbox* mailboxes;
  int size;
  WaitingRoom room{size};
  int leader = 0;
  std::atomic<bool> has_leader{false};
};

thread_local Team* led_team = nullptr;  // the team that this thread leads

// A helper's main loop: it runs the shares that it is offered until the leader dismisses it.
void run_helper(Mailbox& mailbox, WaitingRoom& room) {
  while (true) {
    Mailbox::State state;
    room.wait_until([&] {
      return (state = mailbox.state.load(std::memory_order_relaxed)) == Mailbox::kOffered ||
             state == Mailbox::kDismissed;
    });
    if (state == Mailbox::kDismissed) return;
    mailbox.try_run();
    room.wake();
  }
}

// Makes this thread the team's leader. The destructor dismisses the helpers, even if the job has thrown.
class LeaderScope {
 public:
  LeaderScope(Team& team, int member) : team_(team) {
    team.leader = member;
    led_team = &team;
  }
  ~LeaderScope() {
    led_team = nullptr;
    for (int i = 0; i < team_.size; ++i) team_.mailboxes[i].state.store(Mailbox::kDismissed, std::memory_order_relaxed);
    team_.room.wake();
  }

 private:
  Team& team_;
};

}  // namespace

int team_size() { return led_team ? led_team->size : 1; }

void lead_team(int size, void (*job)(const void*), const void* closure) {
  if (size <= 1) return parallel(1, 1, [&](int64_t, Scratch&) { job(closure); });
  Scratch scratch;
  Team team{scratch.allocate<Mailbox>(size), size};
  for (int i = 0; i < size; ++i) new (team.mailboxes + i) Mailbox;
  // The first thread to start becomes the leader, so a helper never waits for a leader that is queued behind it.
  parallel(size, size, [&](int64_t member, Scratch&) {
    if (team.has_leader.exchange(true)) return run_helper(team.mailboxes[member], team.room);
    const LeaderScope leader_scope(team, int(member));
    job(closure);
  });
}

void run_shares(int count, void (*task)(const void*, Share), const void* closure) {
  Team& team = *led_team;
  // Share i goes to mailbox i. If the leader's own mailbox is not among the first `count`, it takes the last share.
  const int leader_share = team.leader < count ? team.leader : count - 1;
  for (int i = 0; i < count; ++i) {
    Mailbox& mailbox = team.mailboxes[i == leader_share ? team.leader : i];
    mailbox.task = task;
    mailbox.closure = closure;
    mailbox.share = {i, count};
    mailbox.state.store(Mailbox::kOffered, std::memory_order_release);
  }
  team.room.wake();
  led_team = nullptr;  // a share is not divided again
  // The leader runs its own share, and then any that no helper has claimed yet.
  team.mailboxes[team.leader].try_run();
  for (int i = 0; i < count; ++i) {
    if (team.mailboxes[i].state.load(std::memory_order_relaxed) == Mailbox::kOffered) team.mailboxes[i].try_run();
  }
  led_team = &team;
  std::exception_ptr error;
  for (int i = 0; i < count; ++i) {
    Mailbox& mailbox = team.mailboxes[i == leader_share ? team.leader : i];
    team.room.wait_until([&] { return mailbox.state.load(std::memory_order_acquire) == Mailbox::kIdle; });
    if (mailbox.error) error = std::exchange(mailbox.error, nullptr);
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace fastmc
