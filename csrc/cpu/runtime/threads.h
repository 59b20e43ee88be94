// Parallel loops on torch's own thread pool, so that torch.set_num_threads applies to the kernels too.
#pragma once

#include <cstdint>

#include "cpu/runtime/scratch.h"

namespace fastmc {

// Receives the addresses of torch_parallel_for and torch_get_num_threads, from torch's stable C interface. Python looks
// them up, so this module need not link against torch.
void borrow_threads(uintptr_t parallel_for, uintptr_t get_num_threads);

// Returns how many threads are worth waking for about `work` multiply-adds.
int workers_for(double work);

// A scope for one call of a frozen model. Torch's threads spin for milliseconds after their work, so a server that
// takes a short step now and then would keep a second core busy for nothing. After a pause, a thread therefore does
// small work alone, until it has been calling for some time.
class ServingPace {
 public:
  explicit ServingPace(bool is_serving);
  ~ServingPace();

 private:
  const bool is_serving_;
};

// This is the type-erased implementation of `parallel`.
void run_tasks(int64_t count, int workers, void (*task)(const void* closure, int64_t index), const void* closure,
               bool is_uneven = false);

// Calls task(index, scratch) for each index below `count`, on up to `workers` threads, with denormals flushed to zero.
// Idle threads steal tasks from busy ones, so no result may depend on which thread runs a task. The first exception is
// rethrown on the caller's thread.
//
// Threads claim several tasks at a time. Set `is_uneven` if a few adjacent tasks may be most of the work, and they
// claim one at a time instead.
template <class Task>
void parallel(int64_t count, int workers, const Task& task, bool is_uneven = false) {
  const auto call = [](const void* closure, int64_t index) {
    Scratch scratch;
    (*static_cast<const Task*>(closure))(index, scratch);
  };
  run_tasks(count, workers, call, &task, is_uneven);
}

}  // namespace fastmc
