// Parallel loops on torch's own threads, so that torch.set_num_threads holds.
#pragma once

#include <cstdint>

#include "cpu/scratch.h"

namespace fastmc {

// The addresses of torch_parallel_for and torch_get_num_threads, from torch's stable C interface.
void borrow_threads(uintptr_t parallel_for, uintptr_t get_num_threads);

// How many threads are worth waking for about `work` multiply-adds.
int workers_for(double work);

void run_tasks(int64_t count, int workers, void (*task)(const void* closure, int64_t index), const void* closure,
               bool is_uneven = false);

// Calls task(index, scratch) for each index below `count`, with denormals flushed to zero. Free
// threads take over from busy ones, so no result may depend on which thread runs a task. The first
// exception is rethrown on the caller's thread. Threads take tasks in runs, or one at a time if
// `is_uneven` says that a few neighbours may be most of the work.
template <class Task>
void parallel(int64_t count, int workers, const Task& task, bool is_uneven = false) {
  const auto call = [](const void* closure, int64_t index) {
    Scratch scratch;
    (*static_cast<const Task*>(closure))(index, scratch);
  };
  run_tasks(count, workers, call, &task, is_uneven);
}

}  // namespace fastmc
