// A team is a group of threads for a sequential job whose steps are parallel, such as a time loop. The leader runs the
// job. The helpers spin until it offers each of them a share of a step.
//
// A time loop has thousands of steps of a few microseconds, too short to start a parallel loop for each. A barrier
// would be quick enough, but it deadlocks if torch's thread pool gives fewer threads than were asked for, as it does in
// a nested parallel region. Here the leader waits only for shares that a helper has already claimed, and runs any other
// share itself. So the job finishes however many helpers start, even none.
#pragma once

#include <cstdint>

namespace fastmc {

// One of `count` equal parts of some work.
struct Share {
  int index = 0, count = 1;

  // Of `total` items, this share has those from begin(total) up to end(total).
  int64_t begin(int64_t total) const { return total * index / count; }
  int64_t end(int64_t total) const { return total * (index + 1) / count; }
};

// These are the type-erased implementations of with_team and for_each_share.
void lead_team(int size, void (*job)(const void* closure), const void* closure);
void run_shares(int count, void (*task)(const void* closure, Share), const void* closure);

// Returns the size of the team that this thread leads, or 1 if it leads none.
int team_size();

// Calls job() once, on the leader of a team of `size`, with denormals flushed to zero. The leader may be any thread of
// the pool. An exception is rethrown on the caller's thread.
template <class Job>
void with_team(int size, const Job& job) {
  lead_team(size, [](const void* closure) { (*static_cast<const Job*>(closure))(); }, &job);
}

// Calls task(share) for each of `count` shares, which is at most team_size(), and returns when all are done.
// A share usually runs on the same thread every time, and so finds its data in that core's cache.
template <class Task>
void for_each_share(int count, const Task& task) {
  if (count <= 1) return task(Share());
  run_shares(count, [](const void* closure, Share share) { (*static_cast<const Task*>(closure))(share); }, &task);
}

}  // namespace fastmc
