// Threads that stand by while one of them runs a sequential job, and share each of its larger steps.
//
// A time loop has thousands of steps of a few microseconds, too short to start a parallel loop for each. A barrier
// would be quick enough, but waits for ever if torch gives fewer threads than were asked for, as it does in a
// nested region. Here the leader waits only for a share that a helper has already claimed. Any other share it
// takes itself, so the job ends with however many helpers come, even none.
#pragma once

#include <cstdint>

namespace fastmc {

// One of `count` equal parts of some work.
struct Share {
  int index = 0, count = 1;

  // This part of `total` items is from begin(total) up to end(total).
  int64_t begin(int64_t total) const { return total * index / count; }
  int64_t end(int64_t total) const { return total * (index + 1) / count; }
};

void lead_team(int size, void (*job)(const void* closure), const void* closure);
void run_shares(int count, void (*task)(const void* closure, Share), const void* closure);

// The size of the team that this thread leads, or 1.
int team_size();

// Calls job() once, on any thread, with denormals flushed to zero. Its exception is rethrown on the caller's thread.
template <class Job>
void with_team(int size, const Job& job) {
  lead_team(size, [](const void* closure) { (*static_cast<const Job*>(closure))(); }, &job);
}

// Calls task(share) for each of `count` shares, which is at most team_size(), and returns when all are done.
// A share usually runs on the same thread every time, and so finds its data in that core's cache.
template <class Task>
void share_out(int count, const Task& task) {
  if (count <= 1) return task(Share());
  run_shares(count, [](const void* closure, Share share) { (*static_cast<const Task*>(closure))(share); }, &task);
}

}  // namespace fastmc
