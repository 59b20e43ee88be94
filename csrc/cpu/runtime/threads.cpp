#include "cpu/runtime/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <new>
#include <stdexcept>

#include "cpu/runtime/matrix_unit.h"
#include "cpu/runtime/team.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fastmc {
namespace {

using RangeCallback = void (*)(int64_t begin, int64_t end, void* context);
int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, RangeCallback, void* context) = nullptr;
int32_t (*torch_get_num_threads)(uint32_t*) = nullptr;

// Waking a thread costs about as much as this many multiply-adds.
constexpr double kWorkPerThread = 6e5;

// See ServingPace. A burst is a series of calls with no pause between them.
using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds kPause{2000}, kShortBurst{1000};
constexpr double kWorkAfterPause = 2e7;  // the least that wakes the pool in a short burst
thread_local struct {
  Clock::time_point burst_start, last_end;
  bool is_short_burst;
} pace;

// Flushes denormals to zero for its lifetime. Vanishing gradients become denormal, and denormal arithmetic is many
// times slower. Each worker sets the mode for itself: if the caller set it, a thread that the pool started meanwhile
// would inherit it permanently.
class FlushDenormals {
 public:
  FlushDenormals() : previous_(get()) { set(previous_ | kFlush); }
  ~FlushDenormals() { set(previous_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;  // MXCSR: flush to zero, denormals are zero
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;  // FPCR.FZ
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  uint64_t previous_;
};

// The range of tasks that one thread starts on. It has a cache line to itself.
struct alignas(64) Queue {
  std::atomic<int64_t> next;
  int64_t end;
};

struct Job {
  void (*task)(const void*, int64_t);
  const void* closure;
  Queue* queues;
  int64_t threads, grain;
  std::atomic<bool> failed{false};
  std::exception_ptr error{};
};

// A worker's main loop. It starts on the range that torch's own loops would give this thread, whose data is likeliest
// to be in its cache, and then steals from the other ranges.
void run_worker(int64_t thread, int64_t, void* context) noexcept {
  Job& job = *static_cast<Job*>(context);
  const FlushDenormals flush;
  try {
    const Scratch outer_scope;  // stops the arena from shrinking between tasks
    for (int64_t offset = 0; offset < job.threads; ++offset) {
      Queue& queue = job.queues[(thread + offset) % job.threads];
      while (queue.next.load(std::memory_order_relaxed) < queue.end && !job.failed.load(std::memory_order_relaxed)) {
        const int64_t first = queue.next.fetch_add(job.grain, std::memory_order_relaxed);
        for (int64_t i = first; i < std::min(first + job.grain, queue.end); ++i) job.task(job.closure, i);
      }
    }
  } catch (...) {
    if (!job.failed.exchange(true)) job.error = std::current_exception();
  }
  release_tiles();
}

}  // namespace

void borrow_threads(uintptr_t parallel_for, uintptr_t get_num_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
  // A forked child inherits the pool's state but not its threads, and would wait for them for ever.
  pthread_atfork(nullptr, nullptr, [] { torch_get_num_threads = nullptr; });
}

ServingPace::ServingPace(bool is_serving) : is_serving_(is_serving) {
  if (!is_serving) return;
  const Clock::time_point now = Clock::now();
  if (now - pace.last_end > kPause) pace.burst_start = now;
  pace.is_short_burst = now - pace.burst_start < kShortBurst;
}

ServingPace::~ServingPace() {
  if (is_serving_) pace.last_end = Clock::now(), pace.is_short_burst = false;
}

int workers_for(double work) {
  if (work < 2 * kWorkPerThread) return 1;
  if (pace.is_short_burst && work < kWorkAfterPause && team_size() == 1) return 1;
  uint32_t threads = team_size();
  if (threads == 1 && (!torch_get_num_threads || torch_get_num_threads(&threads) != 0)) return 1;
  return int(std::min<double>(threads, work / kWorkPerThread));
}

void run_tasks(int64_t count, int workers, void (*task)(const void*, int64_t), const void* closure, bool is_uneven) {
  if (count == 0) return;
  // Inside a team the pool's threads are already spinning as its helpers, so the loop is shared among them.
  const bool leads_a_team = team_size() > 1;
  const int64_t threads = std::min<int64_t>(leads_a_team ? std::min(workers, team_size()) : workers, count);
  Scratch scratch;
  const int64_t grain = is_uneven ? 1 : std::max<int64_t>(1, count / (16 * threads));
  Job job{task, closure, scratch.allocate<Queue>(threads), threads, grain};
  for (int64_t i = 0; i < threads; ++i) new (job.queues + i) Queue{{count * i / threads}, count * (i + 1) / threads};
  if (threads == 1) {
    run_worker(0, 0, &job);
  } else if (leads_a_team) {
    for_each_share(int(threads), [&](Share share) { run_worker(share.index, 0, &job); });
  } else if (torch_parallel_for(0, threads, 1, run_worker, &job) != 0) {
    throw std::runtime_error("fastmc: torch could not start its threads");
  }
  if (job.error) std::rethrow_exception(job.error);
}

}  // namespace fastmc
