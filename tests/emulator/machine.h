// The emulated device. device.py mirrors these structs with ctypes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace emulator {

struct Settings {
  int64_t reverse = 0;  // run blocks, warps and lanes from last to first
  int64_t architecture = 80;
  int64_t multiprocessors = 84;
  int64_t shared_limit = 99 * 1024;  // for a block, as on sm_86
  int64_t device_count = 1;
  int64_t current_device = 0;
  int64_t error = 0;  // a cudaError_t for every call into the runtime to return
};

struct Launch {
  int64_t function, blocks, threads, shared_bytes, stream, device;
  int64_t mma_count, bytes_copied;  // by whole warps, and from global memory by cp.async
};

extern Settings settings;
extern int bank_conflicts;  // the matrices so far that ldmatrix could not have read in one pass

// A kernel takes one struct, which `__grid_constant__` turns into a reference.
using KernelFunction = void (*)(const void*);

// Runs a grid and fills in the counts. Returns the first fault, or nothing.
std::string run_grid(Launch& launch, const void* argument);

// For the thread that is running.

struct Index {
  unsigned x;
};
extern Index thread_index, block_index;

// Abandons the launch.
[[noreturn]] void fault(const char* what);

void block_barrier();

// Waits until every lane of the warp has made this call with the same `operation`, which then runs once
// on all their `operands`.
using WarpOperation = void (*)(void* const* operands);
void warp_collective(WarpOperation operation, void* operands);

void* shared_memory();
void check_shared_vector(const void* address);  // 16 aligned bytes within the block's shared memory
void start_copy(void* to, const void* from);    // zeros if `from` is null
void land_copies();
Launch& current_launch();

}  // namespace emulator
