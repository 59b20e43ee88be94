// Runs each CUDA thread as a fiber, in the order that is most likely to expose a race: each warp runs up to its next
// block barrier before another warp starts, and each lane up to its next warp-wide instruction.
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "machine.h"

namespace emulator {

Settings settings;
Index thread_index, block_index;

namespace {

constexpr int kWarpSize = 32;
constexpr size_t kStackBytes = 128 * 1024;
constexpr unsigned char kPoison = 0xFF;  // NaN in all three float formats
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kGuardBytes = 0;  // the sanitizer has its own red zone, which also catches reads
#else
constexpr size_t kGuardBytes = 16 * 1024;  // follow shared memory, and must still hold kPoison when a block ends
#endif

enum class State { kReady, kAtCollective, kAtBarrier, kDone };

// swapcontext makes a system call at every switch, so only a fiber's first entry uses ucontext.
struct Context {
  void* registers[5];
};

struct Copy {
  void* to;
  unsigned char bytes[16];
};

struct Fiber {
  Context context;
  bool started = false;
  State state = State::kReady;
  WarpOperation operation = nullptr;
  void* operands = nullptr;
  std::vector<Copy> copies;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
};

std::vector<Fiber> fibers;
Context scheduler;
Launch* launch;
const void* kernel_argument;
unsigned char* shared;
std::string first_fault;

Fiber& running() { return fibers[thread_index.x]; }

[[gnu::noipa, gnu::no_sanitize_address]] void jump(Context& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa, gnu::no_sanitize_address]] void switch_context(Context& from, Context& to) {
  if (!__builtin_setjmp(from.registers)) jump(to);
}

void suspend(State state) {
  running().state = state;
  switch_context(running().context, scheduler);
}

void fiber_main() {
  for (;;) {
    reinterpret_cast<KernelFunction>(launch->function)(kernel_argument);
    if (!running().copies.empty()) fault("a thread ended with copies that it never waited for");
    suspend(State::kDone);
  }
}

[[gnu::noipa, gnu::no_sanitize_address]] void start(Fiber& fiber) {
  static ucontext_t entry;
  getcontext(&entry);
  entry.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  entry.uc_link = nullptr;
  makecontext(&entry, fiber_main, 0);
  fiber.started = true;
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&entry);
}

void record_fault(const char* what) {
  if (!first_fault.empty()) return;
  first_fault =
      what + (" (block " + std::to_string(block_index.x) + ", thread " + std::to_string(thread_index.x) + ")");
}

int64_t in_order(int64_t index, int64_t count) { return settings.reverse ? count - 1 - index : index; }

// Runs a warp until it reaches a block barrier or ends.
void run_warp(int first) {
  Fiber* lanes = &fibers[first];
  while (first_fault.empty()) {
    for (int i = 0; i < kWarpSize && first_fault.empty(); ++i) {
      thread_index.x = unsigned(first + in_order(i, kWarpSize));
      running().started ? switch_context(scheduler, running().context) : start(running());
    }
    auto differs = [&](const Fiber& lane) {
      return lane.state != lanes->state || (lane.state == State::kAtCollective && lane.operation != lanes->operation);
    };
    if (std::any_of(lanes, lanes + kWarpSize, differs))
      return record_fault("the lanes of a warp diverged at a collective");
    if (lanes->state != State::kAtCollective) return;
    void* operands[kWarpSize];
    for (int lane = 0; lane < kWarpSize; ++lane) operands[lane] = lanes[lane].operands;
    lanes->operation(operands);
  }
}

void run_block() {
  const int64_t warps = launch->threads / kWarpSize;
  std::memset(shared, kPoison, launch->shared_bytes + kGuardBytes);
  do {
    for (int64_t i = 0; i < warps; ++i) run_warp(int(in_order(i, warps)) * kWarpSize);
    for (int64_t i = 0; i < warps; ++i) {
      if (fibers[i * kWarpSize].state != fibers[0].state) record_fault("a warp ended while others wait at a barrier");
    }
  } while (first_fault.empty() && fibers[0].state == State::kAtBarrier);
  const unsigned char* guard = shared + launch->shared_bytes;
  if (std::any_of(guard, guard + kGuardBytes, [](unsigned char byte) { return byte != kPoison; })) {
    record_fault("a write beyond the block's shared memory");
  }
}

}  // namespace

std::string run_grid(Launch& grid, const void* argument) {
  if (grid.threads % kWarpSize) return "the emulator runs only whole warps";
  const std::unique_ptr<unsigned char[]> memory(new unsigned char[grid.shared_bytes + kGuardBytes]);
  launch = &grid, kernel_argument = argument, shared = memory.get();
  first_fault.clear();
  if (int64_t(fibers.size()) < grid.threads) fibers.resize(grid.threads);
  for (int64_t i = 0; i < grid.blocks && first_fault.empty(); ++i) {
    block_index.x = unsigned(in_order(i, grid.blocks));
    run_block();
  }
  if (!first_fault.empty()) fibers.clear();  // they stopped in the middle of the kernel
  return first_fault;
}

void fault(const char* what) {
  record_fault(what);
  for (;;) suspend(State::kDone);
}

void block_barrier() { suspend(State::kAtBarrier); }

void warp_collective(WarpOperation operation, void* operands) {
  running().operation = operation;
  running().operands = operands;
  suspend(State::kAtCollective);
}

void* shared_memory() { return shared; }

void check_shared_vector(const void* address) {
  const auto offset = int64_t(reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(shared));
  if (offset < 0 || offset + 16 > launch->shared_bytes) fault("an access beyond the block's shared memory");
  if (offset % 16) fault("a misaligned address in shared memory");
}

// The destination holds NaN from now until the wait, because the hardware promises nothing about it in between.
void start_copy(void* to, const void* from) {
  check_shared_vector(to);
  if (reinterpret_cast<uintptr_t>(from) % 16) fault("a misaligned address in global memory");
  Copy copy{to, {}};
  if (from) {
    std::memcpy(copy.bytes, from, sizeof copy.bytes);
    launch->bytes_copied += sizeof copy.bytes;
  }
  running().copies.push_back(copy);
  std::memset(to, kPoison, sizeof copy.bytes);
}

void complete_copies() {
  for (const Copy& copy : running().copies) std::memcpy(copy.to, copy.bytes, sizeof copy.bytes);
  running().copies.clear();
}

Launch& current_launch() { return *launch; }

}  // namespace emulator
